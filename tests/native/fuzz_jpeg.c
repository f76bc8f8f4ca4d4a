/* libFuzzer target for the JPEG decoder. The last bytes of an input choose the box, and the rest is the file. */
#include <assert.h>
#include <stdlib.h>

#include "jpeg/decode.h"

#define PARAMETERS 8

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < PARAMETERS) return 0;
    const uint8_t *p = data + size - PARAMETERS;
    tfr_span file = {memcpy(malloc(size - PARAMETERS + 1), data, size - PARAMETERS), size - PARAMETERS};
    tfr_jpeg_header header = tfr_jpeg_probe(file);
    assert(!header.components || (header.width > 0 && header.height > 0));
    if (header.components && header.width * header.height <= 1 << 20) {
        int64_t left = header.width * p[0] / 256, top = header.height * p[1] / 256;
        /* A few boxes reach past the image, and must be refused. */
        tfr_jpeg_box box = {left, top, 1 + (header.width - left) * p[2] / 255, 1 + (header.height - top) * p[3] / 255,
                            1 << p[4] % 4, p[4] & 4};
        size_t width = 1 + p[5] % 40, height = 1 + p[6] % 40, channels = p[7] & 1 ? 1 : 3;
        tfr_form form = {channels, p[7] & 2, p[7] & 4, p[7] & 8, {1, 2, 3}, {0, -1, 1}};
        void *out = malloc(width * height * channels * (form.floats ? sizeof(float) : 1));
        tfr_jpeg_scratch scratch = {0};
        bool done = tfr_jpeg_decode(file, box, out, width, height, &form, &scratch);
        assert(!done || (left + box.width <= header.width && top + box.height <= header.height));
        free(out), free(scratch.data);
    }
    free((void *)file.data);
    return 0;
}
