#include "trace.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "common.h"

enum {
    MAX_COUNT = 1 << 24,
    PROMPT = 0,
    OUTPUT = 1,
    WANTED = 2
};

static const char *const names[WANTED] = {"ContextTokens", "GeneratedTokens"};
static const char padding[] = " \t\r\n\"";

struct reader {
    const char *path;
    long line;
    int fields;          /* in the header; 0 until it is read */
    int columns[WANTED]; /* where each wanted one is */
    int time_column;     /* -1 if there is none */
};

/* Cuts off the text up to the next comma outside quotes, less its padding. NULL at the end. */
static char *next_field(char **rest) {
    char *field = *rest;
    if (!field)
        return NULL;
    char *end = field;
    for (int quoted = 0; *end && (quoted || *end != ','); end++)
        quoted ^= *end == '"';
    *rest = *end ? end + 1 : NULL;
    while (end > field && strchr(padding, end[-1]))
        end--;
    *end = '\0';
    return field + strspn(field, padding);
}

static void read_header(struct reader *reader, char *text) {
    int found[WANTED] = {0};
    for (const char *field = next_field(&text); field; field = next_field(&text)) {
        for (int i = 0; i < WANTED; i++) {
            if (strcasecmp(field, names[i]) == 0) {
                reader->columns[i] = reader->fields;
                found[i]++;
            }
        }
        if (strcasecmp(field, "TIMESTAMP") == 0)
            reader->time_column = reader->fields;
        reader->fields++;
    }
    for (int i = 0; i < WANTED; i++)
        if (found[i] != 1)
            errx(2,
                 "%s:%ld: the header has %d columns named %s; a trace is comma-separated UTF-8 "
                 "whose first line names %s and %s once each",
                 reader->path, reader->line, found[i], names[i], names[PROMPT], names[OUTPUT]);
}

static int32_t read_count(const struct reader *reader, int column, const char *field) {
    const long least = column == PROMPT ? 1 : 0;
    char *end = NULL;
    const long count = strtol(field, &end, 10);
    if (end == field || *end || count < least || count > MAX_COUNT)
        errx(2, "%s:%ld: %s is \"%.40s\"; it must be from %ld to %d, in digits alone", reader->path,
             reader->line, names[column], field, least, MAX_COUNT);
    return (int32_t)count;
}

/* A spreadsheet's row of totals or means has counts too, but a label in place of a time. */
static void refuse_summary(const struct reader *reader, int column, const char *field) {
    const int no_time = column == reader->time_column && !strpbrk(field, "0123456789");
    if (no_time || strcasecmp(field, "Total") == 0)
        errx(2, "%s:%ld: field %d is \"%.40s\", so the line is no request; remove summary rows",
             reader->path, reader->line, column + 1, field);
}

static struct trace_request read_request(const struct reader *reader, char *text) {
    const char *wanted[WANTED] = {"", ""};
    int fields = 0;
    for (const char *field = next_field(&text); field; field = next_field(&text), fields++) {
        refuse_summary(reader, fields, field);
        for (int i = 0; i < WANTED; i++)
            if (fields == reader->columns[i])
                wanted[i] = field;
    }
    if (fields != reader->fields)
        errx(2, "%s:%ld: the line has %d fields, and the header has %d", reader->path, reader->line,
             fields, reader->fields);
    const int32_t prompt = read_count(reader, PROMPT, wanted[PROMPT]);
    const int32_t output = read_count(reader, OUTPUT, wanted[OUTPUT]);
    return (struct trace_request){prompt, prompt + (output > 0 ? output - 1 : 0)};
}

static void append(struct trace *trace, struct trace_request request) {
    if ((trace->count & (trace->count - 1)) == 0) { /* full at each power of two */
        struct trace_request *grown =
            reallocarray(trace->requests, 2 * (size_t)trace->count + 1, sizeof request);
        if (!grown)
            errx(1, "out of host memory");
        trace->requests = grown;
    }
    trace->requests[trace->count++] = request;
}

struct trace trace_read(const char *path) {
    FILE *file = fopen(path, "r");
    if (!file)
        err(2, "%s", path);
    struct reader reader = {.path = path, .time_column = -1};
    struct trace trace = {0};
    char *text = NULL;
    size_t capacity = 0;
    while (getline(&text, &capacity, file) >= 0) {
        reader.line++;
        if (strspn(text, " \t\r\n,") == strlen(text))
            continue;
        if (reader.fields == 0)
            read_header(&reader, text);
        else
            append(&trace, read_request(&reader, text));
    }
    if (ferror(file))
        err(2, "%s", path);
    if (trace.count == 0)
        errx(2, "%s:%ld: the file ends before any request", path, reader.line);
    free(text);
    fclose(file);
    return trace;
}
