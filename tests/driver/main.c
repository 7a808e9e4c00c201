/* The CUDA back end against a fake driver. The library opens the driver once in a process, so each
 * test has a process of its own. */
#include "app.h"

int main(void) {
    Suite *suite = suite_create("driver");
    TCase *const cases[] = {device_tests(), call_tests(),     failure_tests(),
                            fork_tests(),   lifetime_tests(), random_tests()};
    for (size_t i = 0; i < sizeof cases / sizeof(TCase *); i++) {
        tcase_add_checked_fixture(cases[i], app_choose_gpu, expect_nothing_live);
        tcase_set_timeout(cases[i], 60);
        suite_add_tcase(suite, cases[i]);
    }
    SRunner *runner = srunner_create(suite);
    srunner_set_fork_status(runner, CK_FORK);
    srunner_run_all(runner, CK_ENV);
    const int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed != 0;
}
