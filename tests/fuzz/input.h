/* A fuzzer's bytes, read as the choices of a program that uses the library.
 *
 * The choices alone always make valid calls, so that most inputs reach a kernel. An input also
 * names up to three twists: places at which the program goes wrong. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT(...) ((int32_t)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)))

/* Past its end an input goes on with noise, which its first bytes seed. */
void input_open(const uint8_t *bytes, size_t size);

/* Bulk contents, which take nothing from the input. */
uint64_t noise(void);

/* From `least` to `most`, or `least` if there is none. */
int32_t between(int32_t least, int32_t most);
bool one_in(int32_t odds);
#define PICK(...) ((int64_t[]){__VA_ARGS__}[between(0, COUNT(__VA_ARGS__) - 1)])

/* Whether this place is one of the input's twists. */
bool twist(void);

/* From a twist on, or from this call, the library may refuse. */
void excuse(void);
bool is_excused(void);

/* Near `value`, or at the edge of a limit or of a type. */
int64_t wild(int64_t value);

/* Each gives `value`, unless it is a twist. */
int32_t number(int64_t value);
float real(float value);

/* Mostly from 1 to `most`, and at times 0. A twist makes it large. */
int32_t extent(int32_t most);
