#define _DEFAULT_SOURCE
#include "heap.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

/* AddressSanitizer is told of the room around a block, and of idle memory. */
#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, size) ((void)0)
#endif

#define SMALLEST_BYTES (32 * 1024) /* malloc recycles smaller blocks well by itself. */
#define MAPPED_BYTES (256 * 1024)  /* malloc would keep larger ones for good, in the arena of each thread. */
#define HUGE_BYTES (4 << 20)
#define CLASSES 400
#define LINES 32 /* Columns start on different cache lines, or they would evict each other. */

struct tfr_heap {
    atomic_size_t holds, lent_bytes, peak_bytes;
    atomic_flag busy; /* guards what follows */
    atomic_bool closed;
    size_t keep_bytes, idle_bytes;
    void *idle[CLASSES]; /* lists, linked through each block's first word */
};

/* Eight sizes for each doubling, from class 1 on. Class 0 is not recycled. */
static size_t class_bytes(unsigned size_class) { return (size_t)(8 + size_class % 8) << (12 + size_class / 8); }

static unsigned class_of(size_t size) {
    unsigned shift = 60 - (unsigned)__builtin_clzll(size);
    return 8 * (shift - 12) + (unsigned)(size >> shift) - 7;
}

/* The holder may be a thread that a fork has left behind, so give up soon. */
static bool try_lock(tfr_heap *heap) {
    for (int attempt = 0; attempt < 1000; attempt++)
        if (!atomic_flag_test_and_set_explicit(&heap->busy, memory_order_acquire)) return true;
    return false;
}

static void unlock(tfr_heap *heap) { atomic_flag_clear_explicit(&heap->busy, memory_order_release); }

static void *pop(tfr_heap *heap, unsigned size_class) {
    void *memory = heap->idle[size_class];
    if (memory) heap->idle[size_class] = *(void **)memory, heap->idle_bytes -= class_bytes(size_class);
    return memory;
}

/* `size` is that of the block's class, or 0. */
static void give_back(void *memory, size_t size) {
    ASAN_UNPOISON_MEMORY_REGION(memory, size);
    if (size >= MAPPED_BYTES) munmap(memory, size);
    else free(memory);
}

/* Unlock, and free idle blocks until no more than `keep_bytes` are left. */
static void trim_and_unlock(tfr_heap *heap, size_t keep_bytes) {
    void *unwanted = NULL;
    for (unsigned size_class = 1; heap->idle_bytes > keep_bytes;) {
        void *memory = pop(heap, size_class);
        if (memory) *(void **)memory = unwanted, ((size_t *)memory)[1] = class_bytes(size_class), unwanted = memory;
        else size_class++;
    }
    unlock(heap);
    for (void *next; unwanted; unwanted = next) next = *(void **)unwanted, give_back(unwanted, ((size_t *)unwanted)[1]);
}

tfr_heap *tfr_heap_new(size_t keep_bytes) {
    tfr_heap *heap = malloc(sizeof *heap);
    if (heap) *heap = (tfr_heap){.holds = 1, .busy = ATOMIC_FLAG_INIT, .keep_bytes = keep_bytes};
    return heap;
}

tfr_heap *tfr_heap_hold(tfr_heap *heap) {
    if (heap) atomic_fetch_add(&heap->holds, 1);
    return heap;
}

void tfr_heap_release(tfr_heap *heap) {
    if (heap && atomic_fetch_sub(&heap->holds, 1) == 1) tfr_heap_close(heap), free(heap);
}

size_t tfr_heap_peak(const tfr_heap *heap) { return heap->peak_bytes; }

void tfr_heap_keep(tfr_heap *heap, size_t keep_bytes) {
    if (try_lock(heap)) trim_and_unlock(heap, heap->keep_bytes = keep_bytes);
}

void tfr_heap_close(tfr_heap *heap) {
    heap->closed = true;
    if (try_lock(heap)) trim_and_unlock(heap, 0);
}

/* Jobs differ in size, so take the best fit up to half as large again. */
static void *recycled(tfr_heap *heap, unsigned *size_class) {
    if (!try_lock(heap)) return NULL;
    for (unsigned larger = *size_class; larger <= *size_class + 4; larger++) {
        void *memory = pop(heap, larger);
        if (memory) return unlock(heap), *size_class = larger, memory;
    }
    /* What is idle has sizes that nobody wants. */
    size_t size = class_bytes(*size_class), spare = heap->keep_bytes / 4;
    trim_and_unlock(heap, heap->idle_bytes > spare + size ? heap->idle_bytes - size : spare);
    return NULL;
}

static void *fresh(size_t size, bool has_class) {
    uint8_t *memory = has_class && size >= MAPPED_BYTES
                          ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                          : malloc(size);
    if (memory == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
    size_t lead = -(uintptr_t)memory % 4096;
    if (memory && size >= HUGE_BYTES) madvise(memory + lead, (size - lead) / 4096 * 4096, MADV_HUGEPAGE);
#endif
    return memory;
}

bool tfr_block_grow(tfr_heap *heap, tfr_block *block, size_t used, size_t size) {
    static atomic_uint turn;
    if (size > SIZE_MAX / 4) return false;
    size_t lead = size < SMALLEST_BYTES ? 0 : 64 * (atomic_fetch_add_explicit(&turn, 1, memory_order_relaxed) % LINES);
    size_t total = size + 64 + (size < SMALLEST_BYTES ? 0 : 64 * LINES);
    tfr_block grown = {.size_class = heap && total > SMALLEST_BYTES ? class_of(total) : 0};
    if (grown.size_class) grown.memory = recycled(heap, &grown.size_class), total = class_bytes(grown.size_class);
    if (!grown.memory && !(grown.memory = fresh(total, grown.size_class))) return false;
    lead += -(uintptr_t)grown.memory % 64;
    grown.data = (uint8_t *)grown.memory + lead;
    grown.capacity = grown.size_class ? total - lead : size;
    ASAN_POISON_MEMORY_REGION(grown.memory, total);
    ASAN_UNPOISON_MEMORY_REGION(grown.data, grown.capacity);
    if ((grown.heap = tfr_heap_hold(heap))) {
        size_t lent = atomic_fetch_add(&heap->lent_bytes, grown.capacity) + grown.capacity, peak = heap->peak_bytes;
        while (lent > peak && !atomic_compare_exchange_weak(&heap->peak_bytes, &peak, lent)) {}
    }
    if (used) memcpy(grown.data, block->data, used);
    tfr_block_free(block);
    *block = grown;
    return true;
}

void tfr_block_free(tfr_block *block) {
    tfr_heap *heap = block->heap;
    if (heap) heap->lent_bytes -= block->capacity;
    if (block->size_class && try_lock(heap)) {
        size_t size = class_bytes(block->size_class);
        if (!heap->closed && heap->idle_bytes + size <= heap->keep_bytes) {
            ASAN_POISON_MEMORY_REGION(block->memory, size);
            ASAN_UNPOISON_MEMORY_REGION(block->memory, sizeof(void *) + sizeof(size_t));
            *(void **)block->memory = heap->idle[block->size_class];
            heap->idle[block->size_class] = block->memory, heap->idle_bytes += size;
            block->memory = NULL;
        }
        unlock(heap);
    }
    if (block->memory) give_back(block->memory, block->size_class ? class_bytes(block->size_class) : 0);
    tfr_heap_release(heap);
    *block = (tfr_block){0};
}
