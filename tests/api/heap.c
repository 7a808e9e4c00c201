/* The linker sends the static library's allocations here: see --wrap in meson.build. */
#include "heap.h"

#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>

struct heap heap;

void *real_malloc(size_t bytes) __asm__("__real_malloc");
void *real_calloc(size_t count, size_t bytes) __asm__("__real_calloc");
void *real_aligned_alloc(size_t alignment, size_t bytes) __asm__("__real_aligned_alloc");
void real_free(void *memory) __asm__("__real_free");
int real_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*start)(void *),
                        void *argument) __asm__("__real_pthread_create");

void *counted_malloc(size_t bytes) __asm__("__wrap_malloc");
void *counted_calloc(size_t count, size_t bytes) __asm__("__wrap_calloc");
void *counted_aligned_alloc(size_t alignment, size_t bytes) __asm__("__wrap_aligned_alloc");
void counted_free(void *memory) __asm__("__wrap_free");
int counted_pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                           void *(*start)(void *), void *argument) __asm__("__wrap_pthread_create");

static bool may_allocate(void) {
    return ++heap.calls != heap.failing_call;
}

static void *count_live(void *memory) {
    heap.live += memory != NULL;
    return memory;
}

void *counted_malloc(size_t bytes) {
    return may_allocate() ? count_live(real_malloc(bytes)) : NULL;
}

void *counted_calloc(size_t count, size_t bytes) {
    return may_allocate() ? count_live(real_calloc(count, bytes)) : NULL;
}

void *counted_aligned_alloc(size_t alignment, size_t bytes) {
    return may_allocate() ? count_live(real_aligned_alloc(alignment, bytes)) : NULL;
}

void counted_free(void *memory) {
    heap.live -= memory != NULL;
    real_free(memory);
}

int counted_pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                           void *(*start)(void *), void *argument) {
    return may_allocate() ? real_pthread_create(thread, attributes, start, argument) : EAGAIN;
}
