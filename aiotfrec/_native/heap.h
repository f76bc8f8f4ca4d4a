/* Recycled memory for jobs. Page faults on fresh memory would cost up to half of the speed.
 *
 * Threads:  needs no GIL. Any thread may use a heap, also in the child of a fork: it never waits for a lock.
 *           A block has one user at a time.
 * Memory:   a heap lives until its last hold is released, and each block holds it. A NULL heap is malloc.
 */
#ifndef TFR_HEAP_H
#define TFR_HEAP_H

#include "common.h"

typedef struct tfr_heap tfr_heap;

/* Start with zeros. */
typedef struct {
    uint8_t *data; /* aligned to 64 bytes */
    size_t capacity;
    void *memory;
    unsigned size_class;
    tfr_heap *heap;
} tfr_block;

/* Return a heap with one hold, that keeps up to `keep_bytes` idle; or NULL. */
tfr_heap *tfr_heap_new(size_t keep_bytes);

/* Change that limit, and free what is idle beyond it. If the heap is busy for long, nothing changes. */
void tfr_heap_keep(tfr_heap *heap, size_t keep_bytes);
tfr_heap *tfr_heap_hold(tfr_heap *heap);
void tfr_heap_release(tfr_heap *heap);

/* The most bytes that its blocks have had at once. No tracer of Python's sees them. */
size_t tfr_heap_peak(const tfr_heap *heap);

/* Free the idle memory, and keep none from now on. */
void tfr_heap_close(tfr_heap *heap);

/* Move the first `used` bytes to a block of at least `size`. False, with nothing changed, if memory ran out. */
bool tfr_block_grow(tfr_heap *heap, tfr_block *block, size_t used, size_t size);

/* Give the memory back, and zero the block. */
void tfr_block_free(tfr_block *block);

/* Make room for `needed` bytes. If that takes more memory, expect `growth` times as many in the end. */
TFR_INLINE bool tfr_block_reserve(tfr_heap *heap, tfr_block *block, size_t used, size_t needed, double growth) {
    if (TFR_LIKELY(block->data && needed <= block->capacity)) return true;
    if (needed > SIZE_MAX / 4096) return false;
    double least = block->data ? 1.25 : 1, factor = growth < least ? least : growth < 1024 ? growth : 1024;
    return tfr_block_grow(heap, block, used, needed + (size_t)((double)needed * (factor - 1)));
}

#endif
