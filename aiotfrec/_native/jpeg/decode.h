/* Decoding a box of a JPEG straight to its final size, with libjpeg-turbo. None of this needs the GIL.
 *
 * It takes only ordinary, sound files. Pillow decodes or refuses all others, so the two never disagree on
 * whether a file is broken.
 */
#ifndef TFR_JPEG_DECODE_H
#define TFR_JPEG_DECODE_H

#include "../resize.h"

typedef struct {
    int64_t width, height, components;
} tfr_jpeg_header;

/* Walk all the markers of a file, to its end, without decoding it.
 *
 * Input:    untrusted.
 * Returns:  zeros, unless it is a whole 8-bit grey or colour file, in Huffman code, baseline with one scan
 *           or progressive. Nothing in the coded data of such a baseline scan is an error to libjpeg,
 *           which is why decoding may stop below the box.
 */
tfr_jpeg_header tfr_jpeg_probe(tfr_span file);

/* What to decode, in the file's own pixels. It is first shrunk by `scale`: 1, 2, 4 or 8; or 0 to do nothing. */
typedef struct {
    int64_t left, top, width, height, scale, mirrored;
} tfr_jpeg_box;

/* Memory that one thread's calls share. Zero it first, and free `data` afterwards. */
typedef struct {
    uint8_t *data;
    size_t size;
} tfr_jpeg_scratch;

/* Decode a box, and resize it into `out`, in a `form` of 1 or 3 channels.
 *
 * Input:    untrusted, the box too. The width and height are positive.
 * Returns:  false, with `out` in any state, if the box does not fit, memory ran out, the sampling is
 *           unusual, or libjpeg had any complaint or would have to guess at coefficients.
 */
bool tfr_jpeg_decode(tfr_span file, tfr_jpeg_box box, void *out, size_t width, size_t height, const tfr_form *form,
                     tfr_jpeg_scratch *scratch);

#endif
