#ifndef TFR_RESIZE_H
#define TFR_RESIZE_H

#include "common.h"

/* One direction of a resize: the stretch [start, end) of `from` pixels becomes `to` pixels. */
typedef struct {
    size_t from, to;
    float start, end;
    bool mirrored;
} tfr_axis;

/* What to make of the pixels. */
typedef struct {
    size_t channels;
    bool cubic;  /* Pillow's BICUBIC, and else its BILINEAR. Both widen when shrinking. */
    bool planar; /* out[channels][height][width], and else out[height][width][channels] */
    bool floats; /* out has floats, level * scales[channel] + offsets[channel], and else bytes */
    float scales[4], offsets[4];
} tfr_form;

/* Resize 8-bit pixels, each channel by itself. The arithmetic is chosen to give what Pillow gives.
 * An input pixel has `step` bytes, of which the first `form->channels` are kept. An input row has `stride` bytes.
 *
 * Threads:  needs no GIL.
 * Input:    channels <= step <= 4, all sizes are positive, and 0 <= start < end <= from. Floats are aligned.
 * Returns:  false if memory ran out.
 */
bool tfr_resize(const uint8_t *in, size_t stride, size_t step, void *out, const tfr_form *form, tfr_axis x, tfr_axis y);

#endif
