/* The fuzzer's programs on each kind of GPU. No kernel runs, so tensors may be of any size, and
 * what is under test is that every launch and tensor map keeps to the driver's limits. */
#include "app.h"
#include "programs.h"

enum {
    INPUTS = 5000
};

static const int architectures[] = {75, 80, 86, 87, 89, 90, 100, 120, 990};

START_TEST(random_calls_keep_to_the_drivers_rules) {
    struct app app = {0};
    int32_t runs = 0;
    fake.arch = architectures[_i];
    EXPECT_OK(app, app_open_context(&app));
    for (int32_t i = 0; i < INPUTS && !fake.breach; i++) {
        const int32_t seed = _i * INPUTS + i;
        input_open((const uint8_t *)&seed, sizeof seed);
        run_program(app.ctx, ATTN_DEVICE_CUDA);
        runs += verdict.ran;
    }
    app_close(&app);
    expect_nothing_live();
    ck_assert_int_gt(runs, INPUTS / 3);
}

TCase *random_tests(void) {
    TCase *tests = tcase_create("random");
    tcase_add_loop_test(tests, random_calls_keep_to_the_drivers_rules, 0,
                        sizeof architectures / sizeof *architectures);
    return tests;
}
