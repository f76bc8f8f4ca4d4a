#include "permute.h"

#include <stdlib.h>

/* With the number in the low bits, no two keys are equal. */
TFR_INLINE uint64_t key_of(uint64_t number, uint64_t seed, uint64_t low) {
    uint64_t hash = number * 0x9e3779b97f4a7c15ull + seed;
    hash = (hash ^ hash >> 30) * 0xbf58476d1ce4e5b9ull;
    hash = (hash ^ hash >> 27) * 0x94d049bb133111ebull;
    return (hash & ~low) | number;
}

/* The keys are uniform, so dealing them by their top bits leaves a few in each bucket to be sorted. */
bool tfr_permutation(uint64_t seed, uint64_t *order, size_t count) {
    if (count == 0) return true;
    int bits = 64 - __builtin_clzll(count), top = bits > 3 ? bits - 2 : 1;
    uint64_t low = ((uint64_t)1 << bits) - 1;
    size_t buckets = (size_t)1 << top, *next = calloc(buckets + 1, sizeof *next);
    if (!next) return false;
    for (size_t i = 0; i < count; i++) next[(key_of(i, seed, low) >> (64 - top)) + 1]++;
    for (size_t b = 0; b < buckets; b++) next[b + 1] += next[b];
    for (size_t i = 0; i < count; i++) {
        uint64_t key = key_of(i, seed, low);
        order[next[key >> (64 - top)]++] = key;
    }
    free(next);
    for (size_t i = 1; i < count; i++) {
        uint64_t key = order[i];
        size_t j = i;
        for (; j && order[j - 1] > key; j--) order[j] = order[j - 1];
        order[j] = key;
    }
    for (size_t i = 0; i < count; i++) order[i] &= low;
    return true;
}
