/* The CUDA back end against a fake driver. */
#include "app.h"

int main(void) {
    TCase *const cases[] = {device_tests(), call_tests(),     launch_tests(), failure_tests(),
                            fork_tests(),   lifetime_tests(), random_tests()};
    const size_t count = sizeof cases / sizeof(TCase *);
    for (size_t i = 0; i < count; i++)
        tcase_add_checked_fixture(cases[i], app_choose_gpu, expect_nothing_live);
    return run_cases(cases, count);
}
