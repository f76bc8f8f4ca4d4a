/* The permutation behind every shuffle. Saved states depend on it; _order/hashing.py is its definition. */
#ifndef TFR_PERMUTE_H
#define TFR_PERMUTE_H

#include "common.h"

/* Write the numbers below `count`, ordered by their hashes.
 *
 * Threads:  needs no GIL.
 * Returns:  false if memory ran out.
 */
bool tfr_permutation(uint64_t seed, uint64_t *order, size_t count);

#endif
