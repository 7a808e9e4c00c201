/* A table of text, filled cell by cell from its heading row on. */
#pragma once

#include <stdbool.h>

struct table {
    int columns;
    int count;
    char **cells;
};

__attribute__((format(printf, 2, 3))) void table_add(struct table *table, const char *format, ...);

/* Prints the table in aligned columns, and frees its cells. */
void table_finish(struct table *table, bool markdown);
