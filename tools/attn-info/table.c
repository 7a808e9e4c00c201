#include "table.h"

#include <err.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void table_add(struct table *table, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char **cells = (char **)reallocarray((void *)table->cells, table->count + 1, sizeof *cells);
    if (!cells || vasprintf(&cells[table->count], format, arguments) < 0)
        errx(1, "out of memory");
    va_end(arguments);
    table->cells = cells;
    table->count++;
}

static int column_width(const struct table *table, int column) {
    int width = 0;
    for (int i = column; i < table->count; i += table->columns) {
        const int length = (int)strlen(table->cells[i]);
        width = length > width ? length : width;
    }
    return width;
}

/* A NULL row is the rule under the heading. */
static void print_row(const struct table *table, char *const *row, bool markdown) {
    for (int column = 0; column < table->columns; column++) {
        const int width = column_width(table, column);
        const bool padded = markdown || column < table->columns - 1;
        fputs(markdown ? "| " : "  ", stdout);
        if (row)
            printf("%-*s", padded ? width : 0, row[column]);
        for (int i = 0; !row && i < width; i++)
            putchar('-');
        fputs(markdown ? " " : "", stdout);
    }
    puts(markdown ? "|" : "");
}

void table_finish(struct table *table, bool markdown) {
    for (int first = 0; first < table->count; first += table->columns) {
        print_row(table, &table->cells[first], markdown);
        if (first == 0)
            print_row(table, NULL, markdown);
    }
    for (int i = 0; i < table->count; i++)
        free(table->cells[i]);
    free((void *)table->cells);
}
