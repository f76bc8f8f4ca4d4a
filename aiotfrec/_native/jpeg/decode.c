#include "decode.h"

#include <setjmp.h>
#include <stdio.h> /* jpeglib.h needs it first */
#include <stdlib.h>

#include <jpeglib.h>

enum { SOF0 = 0xC0, SOF1, SOF2, DHT = 0xC4, RST0 = 0xD0, RST7 = 0xD7, SOI, EOI, SOS, DQT, DRI = 0xDD, APP0 = 0xE0,
       APP15 = 0xEF, COM = 0xFE };

static size_t big_endian(const uint8_t *p) { return (size_t)p[0] << 8 | p[1]; }

/* Return where the marker after some coded data starts, or file.size. */
static size_t end_of_scan(tfr_span file, size_t at) {
    for (const uint8_t *p; at + 1 < file.size && (p = memchr(file.data + at, 0xFF, file.size - at - 1));) {
        if (p[1] && (p[1] < RST0 || p[1] > RST7)) return (size_t)(p - file.data);
        at = (size_t)(p - file.data) + 2;
    }
    return file.size;
}

tfr_jpeg_header tfr_jpeg_probe(tfr_span file) {
    tfr_jpeg_header header = {0}, none = {0};
    bool progressive = false, scanned = false;
    if (file.size < 2 || file.data[0] != 0xFF || file.data[1] != SOI) return none;
    for (size_t at = 2; file.size - at >= 2 && file.data[at] == 0xFF;) {
        uint8_t marker = file.data[at + 1];
        if (marker == EOI) return scanned ? header : none;
        if ((scanned && !progressive) || file.size - at < 4) break;
        const uint8_t *segment = file.data + at + 2;
        size_t length = big_endian(segment);
        if (length < 2 || length > file.size - at - 2) break;
        at += 2 + length;
        if (marker >= SOF0 && marker <= SOF2) {
            if (header.components || length < 8 || segment[2] != 8 || (segment[7] != 1 && segment[7] != 3)) break;
            header = (tfr_jpeg_header){(int64_t)big_endian(segment + 5), (int64_t)big_endian(segment + 3), segment[7]};
            if (!header.width || !header.height) break;
            progressive = marker == SOF2;
        } else if (marker == SOS) {
            scanned = true;
            at = end_of_scan(file, at);
        } else if (!(marker == DHT || marker == DQT || marker == DRI || marker == COM || (marker >= APP0 && marker <= APP15))) {
            break;
        }
    }
    return none;
}

typedef struct {
    struct jpeg_error_mgr manager;
    jmp_buf escape;
} errors;

static void give_up(j_common_ptr info) { longjmp(((errors *)info->err)->escape, 1); }

static void on_message(j_common_ptr info, int level) {
    if (level < 0) give_up(info); /* a warning */
}

/* With other sampling than 4:4:4, 4:2:2, 4:4:0 and 4:2:0, jpeg_skip_scanlines can land on the wrong row. */
static bool has_usual_sampling(const struct jpeg_decompress_struct *info) {
    for (int component = 0; component < info->num_components; component++) {
        int most = component ? 1 : 2;
        if (info->comp_info[component].h_samp_factor > most || info->comp_info[component].v_samp_factor > most) return false;
    }
    return true;
}

/* Where a progressive file lacks scans, libjpeg smooths the blocks, and its versions do that differently. */
static bool has_all_scans(const struct jpeg_decompress_struct *info) {
    for (int component = 0; info->progressive_mode && component < info->num_components; component++)
        for (int i = 0; i < DCTSIZE2; i++)
            if (info->coef_bits[component][i]) return false;
    return true;
}

/* Return the axis from the shrunk pixels that a stretch touches to `to` pixels, and the first of those. */
static tfr_axis axis_of(int64_t start, int64_t size, int64_t scale, size_t to, size_t *first) {
    int64_t low = start / scale, high = (start + size + scale - 1) / scale;
    *first = (size_t)low;
    return (tfr_axis){.from = (size_t)(high - low),
                      .to = to,
                      .start = (float)(start - low * scale) / (float)scale,
                      .end = (float)(start + size - low * scale) / (float)scale};
}

static bool is_inside(int64_t start, int64_t size, JDIMENSION whole) {
    return start >= 0 && size > 0 && size <= (int64_t)whole - start;
}

static bool decode_box(struct jpeg_decompress_struct *info, tfr_span file, tfr_jpeg_box box, void *out, size_t width,
                       size_t height, const tfr_form *form, tfr_jpeg_scratch *scratch) {
    jpeg_create_decompress(info);
    jpeg_mem_src(info, file.data, (unsigned long)file.size);
    jpeg_read_header(info, TRUE);
    if (!is_inside(box.left, box.width, info->image_width) || !is_inside(box.top, box.height, info->image_height))
        return false;
    if (!has_usual_sampling(info)) return false;
    info->out_color_space = form->channels == 1 ? JCS_GRAYSCALE : JCS_EXT_RGBX;
    info->scale_num = 1, info->scale_denom = (unsigned)box.scale;
    jpeg_start_decompress(info);
    if (!has_all_scans(info)) return false;

    size_t left, top, step = (size_t)info->output_components;
    tfr_axis x = axis_of(box.left, box.width, box.scale, width, &left), y = axis_of(box.top, box.height, box.scale, height, &top);
    x.mirrored = box.mirrored;
    /* With a margin, the colours at the box's edge are interpolated as they are in the whole image. */
    enum { MARGIN = 4 };
    JDIMENSION first = left > MARGIN ? (JDIMENSION)left - MARGIN : 0, last = (JDIMENSION)(left + x.from + MARGIN);
    JDIMENSION columns = (last < info->output_width ? last : info->output_width) - first;
    jpeg_crop_scanline(info, &first, &columns);
    size_t stride = columns * step, size = stride * y.from;
    if (size > scratch->size) {
        free(scratch->data);
        scratch->size = (scratch->data = malloc(size)) ? size : 0;
        if (!scratch->data) return false;
    }
    if (top) jpeg_skip_scanlines(info, (JDIMENSION)top);
    for (size_t row = 0, count; row < y.from; row += count) {
        JSAMPROW rows[4];
        size_t wanted = y.from - row < 4 ? y.from - row : 4;
        for (size_t i = 0; i < wanted; i++) rows[i] = scratch->data + (row + i) * stride;
        if (!(count = jpeg_read_scanlines(info, rows, (JDIMENSION)wanted))) return false;
    }
    return tfr_resize(scratch->data + (left - first) * step, stride, step, out, form, x, y);
}

bool tfr_jpeg_decode(tfr_span file, tfr_jpeg_box box, void *out, size_t width, size_t height, const tfr_form *form,
                     tfr_jpeg_scratch *scratch) {
    if (box.scale != 1 && box.scale != 2 && box.scale != 4 && box.scale != 8) return false;
    errors handler;
    struct jpeg_decompress_struct info = {.err = jpeg_std_error(&handler.manager)};
    handler.manager.error_exit = give_up, handler.manager.emit_message = on_message;
    volatile bool done = false;
    if (!setjmp(handler.escape)) done = decode_box(&info, file, box, out, width, height, form, scratch);
    jpeg_destroy_decompress(&info);
    return done;
}
