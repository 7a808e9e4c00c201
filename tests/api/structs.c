/* The rules for struct_size and for attn_error, which every call shares. */
#include <stddef.h>
#include <string.h>

#include "api.h"

static const attn_target cpu = {sizeof cpu, ATTN_ARCH_CPU, 0};

START_TEST(a_size_that_is_unset_or_short_is_refused) {
    const uint32_t sizes[] = {0, sizeof(void *), offsetof(attn_config, page_budget), UINT32_MAX};
    attn_config config = small_config();
    for (int i = 0; i < COUNT(sizes); i++) {
        config.struct_size = sizes[i];
        INVALID("config.struct_size", attn_query(&cpu, &config, NULL, &error));
    }
    INVALID("config", attn_query(&cpu, NULL, NULL, &error));
}

START_TEST(a_longer_input_needs_a_zero_tail) {
    struct {
        attn_config config;
        unsigned char tail[8];
    } later = {small_config(), {0}};
    later.config.struct_size = sizeof later;
    OK(attn_query(&cpu, &later.config, NULL, &error));
    later.tail[7] = 1;
    UNSUPPORTED("config.struct_size", attn_query(&cpu, &later.config, NULL, &error));
}

START_TEST(a_longer_output_keeps_its_size_and_its_tail) {
    const attn_config config = small_config();
    struct {
        attn_support support;
        uint64_t tail;
    } later = {{.struct_size = sizeof later}, 0};
    OK(attn_query(&cpu, &config, &later.support, &error));
    ck_assert_uint_eq(later.support.struct_size, sizeof later);
    ck_assert_uint_eq(later.support.tier, ATTN_TIER_PLAIN);
    ck_assert_uint_eq(later.tail, 0);
}

START_TEST(a_short_output_is_left_alone) {
    const attn_config config = small_config();
    attn_support support = {.struct_size = offsetof(attn_support, kernel)};
    attn_device_info info = {0};
    attn_variant variant = {0};
    INVALID("support.struct_size", attn_query(&cpu, &config, &support, &error));
    ck_assert_uint_eq(support.tier, 0);
    INVALID("info.struct_size", attn_device_describe(ATTN_DEVICE_CPU, 0, &info, &error));
    ck_assert_int_eq(info.workers, 0);
    INVALID("variant.struct_size", attn_variant_describe(&cpu, 0, &variant, &error));
    ck_assert_str_eq(variant.kernel, "");
}

START_TEST(the_error_is_optional) {
    attn_config config = small_config();
    attn_device_info info = {.struct_size = sizeof info};
    config.min_tier = ATTN_TIER_TUNED;
    ck_assert_uint_eq(attn_query(NULL, NULL, NULL, NULL), ATTN_INVALID_ARGUMENT);
    ck_assert_uint_eq(attn_query(&cpu, &config, NULL, NULL), ATTN_UNSUPPORTED);
    ck_assert_uint_eq(attn_device_describe(ATTN_DEVICE_CPU, 1, &info, NULL), ATTN_NO_DEVICE);
}

START_TEST(a_failure_fills_the_whole_error) {
    attn_error dirty;
    memset(&dirty, 0xFF, sizeof dirty);
    ck_assert_uint_eq(attn_query(NULL, NULL, NULL, &dirty), ATTN_INVALID_ARGUMENT);
    ck_assert_uint_eq(dirty.status, ATTN_INVALID_ARGUMENT);
    ck_assert(dirty.fault == ATTN_FAULT_NONE && dirty.index == 0 && dirty.value == 0);
    ck_assert_str_eq(dirty.message, "target: must not be NULL");
}

START_TEST(constants_have_names) {
    ck_assert_uint_eq(attn_version(),
                      ATTN_VERSION_MAJOR * 10000 + ATTN_VERSION_MINOR * 100 + ATTN_VERSION_PATCH);
    ck_assert_str_eq(attn_status_name(ATTN_INVALID_ARGUMENT), "invalid argument");
    ck_assert_str_eq(attn_status_name(ATTN_DEVICE_FAULT + 1), "unknown");
    ck_assert_str_eq(attn_dtype_name(ATTN_BF16), "bf16");
    ck_assert_str_eq(attn_dtype_name(UINT32_MAX), "unknown");
    const uint32_t sizes[] = {0, 4, 2, 2, 1, 1, 1, 1, 1, 4, 8, 1, 1, 1, 1, 0};
    for (int dtype = 0; dtype < COUNT(sizes); dtype++)
        ck_assert_uint_eq(attn_dtype_size((attn_dtype)dtype), sizes[dtype]);
}

Suite *structs_suite(void) {
    TCase *tests = tcase_create("structs");
    tcase_add_test(tests, a_size_that_is_unset_or_short_is_refused);
    tcase_add_test(tests, a_longer_input_needs_a_zero_tail);
    tcase_add_test(tests, a_longer_output_keeps_its_size_and_its_tail);
    tcase_add_test(tests, a_short_output_is_left_alone);
    tcase_add_test(tests, the_error_is_optional);
    tcase_add_test(tests, a_failure_fills_the_whole_error);
    tcase_add_test(tests, constants_have_names);
    Suite *suite = suite_create("structs");
    suite_add_tcase(suite, tests);
    return suite;
}
