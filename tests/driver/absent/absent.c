/* A machine whose driver cannot be loaded. The test's library path starts with a libcuda.so.1 that
 * is no library, so it holds where a real driver is installed too. */
#include <check.h>
#include <string.h>

#include "attn.h"

START_TEST(no_driver) {
    const attn_ctx_options options = {.struct_size = sizeof options, .device = ATTN_DEVICE_CUDA};
    attn_error error = {0};
    attn_ctx *ctx = NULL;
    int32_t count = 7;
    ck_assert_uint_eq(attn_device_count(ATTN_DEVICE_CUDA, &count, NULL), ATTN_NO_DEVICE);
    ck_assert_int_eq(count, 0);
    ck_assert_uint_eq(attn_ctx_create(&options, &ctx, &error), ATTN_NO_DEVICE);
    ck_assert_msg(strstr(error.message, "no driver") && strstr(error.message, "libcuda.so.1"), "%s",
                  error.message);
    ck_assert_uint_eq(attn_ctx_create(NULL, &ctx, &error), ATTN_OK);
    attn_ctx_destroy(ctx);
}

int main(void) {
    Suite *suite = suite_create("driver");
    TCase *tests = tcase_create("absent");
    tcase_add_test(tests, no_driver);
    suite_add_tcase(suite, tests);
    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    const int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed != 0;
}
