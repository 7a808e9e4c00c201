#include "operators/suites.h"

#define ADD_SUITE(name) srunner_add_suite(runner, name##_suite());

void add_operator_suites(SRunner *runner) {
    EACH_SUITE(ADD_SUITE)
}
