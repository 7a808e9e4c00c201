/* Runs vector_checks.c, if this processor can. */
#include "vectors.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "attn.h"

enum {
    EXIT_SKIPPED = 77
};

int main(void) {
    attn_device_info info = {.struct_size = sizeof info};
    attn_error error;
    setenv("ATTN_CPU_ISA", vectors_isa, 1);
    if (attn_device_describe(ATTN_DEVICE_CPU, 0, &info, &error) != ATTN_OK) {
        puts(error.message);
        return EXIT_FAILURE;
    }
    if (!strstr(info.name, vectors_isa)) {
        printf("skipped: this processor lacks %s\n", vectors_isa);
        return EXIT_SKIPPED;
    }
    SRunner *runner = srunner_create(vectors_suite());
    srunner_run_all(runner, CK_ENV);
    const int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
