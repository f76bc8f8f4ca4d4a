#ifndef TFR_RESIZE_H
#define TFR_RESIZE_H

#include "common.h"

/* One direction of a resize: the stretch [start, end) of `from` pixels becomes `to` pixels. */
typedef struct {
    size_t from, to;
    float start, end;
    bool mirrored;
} tfr_axis;

/* Resize 8-bit pixels with a triangle filter, which is bilinear and widens when shrinking.
 * An input pixel has `step` bytes, of which the first `channels` are kept. An input row has `stride` bytes.
 * The arithmetic is chosen to give what Pillow's BILINEAR gives.
 *
 * Threads:  needs no GIL.
 * Input:    channels <= step <= 4, all sizes are positive, and 0 <= start < end <= from.
 * Returns:  false if memory ran out.
 */
bool tfr_resize(const uint8_t *in, size_t stride, size_t step, uint8_t *out, size_t channels, tfr_axis x, tfr_axis y);

#endif
