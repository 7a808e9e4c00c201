/* The operators' suites, as meson.build lists them. */
#pragma once

#include <check.h>

#include "operators/suite_list.h"

#define DECLARE_SUITE(name) Suite *name##_suite(void);
EACH_SUITE(DECLARE_SUITE)

void add_operator_suites(SRunner *runner);
