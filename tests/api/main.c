#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"

attn_error error;

const char *judge(attn_status status, attn_status wanted, const char *argument) {
    static char verdict[2 * sizeof error.message];
    const attn_error seen = error;
    error = (attn_error){0};
    snprintf(verdict, sizeof verdict, "%s: %s", attn_status_name(status), seen.message);
    if (status != wanted || seen.status != wanted)
        return verdict;
    if (wanted == ATTN_OK)
        return NULL;
    const size_t length = strlen(argument);
    const bool named = strncmp(seen.message, argument, length) == 0 && seen.message[length] == ':';
    return named ? NULL : verdict;
}

attn_config small_config(void) {
    return (attn_config){.struct_size = sizeof(attn_config),
                         .flags = ATTN_PLAN_CAUSAL,
                         .q_heads = 4,
                         .kv_heads = 2,
                         .qk_dim = 8,
                         .q_dtype = ATTN_F32,
                         .page_size = 4,
                         .max_requests = 3,
                         .max_tokens = 6};
}

attn_tensor_desc describe(attn_dtype dtype, int32_t rank, const int64_t *shape) {
    attn_tensor_desc desc = {.struct_size = sizeof desc, .dtype = dtype, .rank = rank};
    memcpy(desc.shape, shape, (size_t)rank * sizeof *shape);
    return desc;
}

static struct {
    _Alignas(16) char memory[4096 + 16];
    attn_tensor *tensor;
} made[64];
static int made_count;

attn_tensor *zeros_at(attn_tensor_desc desc, int offset) {
    ck_assert_int_lt(made_count, COUNT(made));
    memset(made[made_count].memory, 0, sizeof made->memory);
    desc.address = (uintptr_t)&made[made_count].memory[offset];
    OK(attn_tensor_create(&desc, &made[made_count].tensor, &error));
    return made[made_count++].tensor;
}

void free_tensors(void) {
    while (made_count > 0)
        attn_tensor_destroy(made[--made_count].tensor);
}

void *data_of(const attn_tensor *tensor) {
    attn_tensor_desc desc = {.struct_size = sizeof desc};
    OK(attn_tensor_describe(tensor, &desc, &error));
    return (void *)(uintptr_t)desc.address;
}

int main(void) {
    SRunner *runner = srunner_create(structs_suite());
    srunner_add_suite(runner, tensors_suite());
    srunner_add_suite(runner, queries_suite());
    srunner_add_suite(runner, arguments_suite());
    srunner_add_suite(runner, overlaps_suite());
    srunner_add_suite(runner, handles_suite());
    srunner_run_all(runner, CK_ENV);
    const int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
