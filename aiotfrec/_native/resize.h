#ifndef TFR_RESIZE_H
#define TFR_RESIZE_H

#include "common.h"

/* One direction of a resize: the stretch [0, extent) of `from` pixels becomes `to` pixels. */
typedef struct {
    size_t from, to;
    float extent;
} tfr_axis;

/* Resize 8-bit pixels with a triangle filter, which is bilinear and widens when shrinking.
 * An input pixel has `step` bytes, of which the first `channels` are kept.
 * The arithmetic is chosen to give what Pillow's BILINEAR gives.
 *
 * Threads:  needs no GIL.
 * Input:    channels <= step <= 4, all sizes are positive, and 0 < extent <= from.
 * Returns:  false if memory ran out.
 */
bool tfr_resize(const uint8_t *in, uint8_t *out, size_t step, size_t channels, tfr_axis x, tfr_axis y);

#endif
