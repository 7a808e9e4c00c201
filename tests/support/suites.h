#pragma once

#include <check.h>

/* attention/ */
Suite *variants_suite(void);
Suite *shapes_suite(void);
Suite *memory_suite(void);
Suite *features_suite(void);
Suite *formats_suite(void);
Suite *rotation_suite(void);
Suite *wide_suite(void);
Suite *pitfalls_suite(void);
Suite *faults_suite(void);
Suite *repeats_suite(void);
Suite *graphs_suite(void);
Suite *random_suite(void);

/* operators/ */
Suite *write_suite(void);
Suite *copy_suite(void);
Suite *merge_suite(void);
Suite *step_suite(void);
