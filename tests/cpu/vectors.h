#pragma once

#include <check.h>

/* Compiled for one instruction set, so nothing may call it on a processor that lacks that set. */
Suite *vectors_suite(void);

extern const char vectors_isa[];
