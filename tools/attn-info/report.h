/* Printing a survey to standard output. */
#pragma once

#include "survey.h"

void report_tables(const struct survey *survey, bool markdown);
void report_json(const struct survey *survey);
