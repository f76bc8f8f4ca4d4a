#include "framing.h"

#include <stdlib.h>

tfr_status tfr_scan(tfr_span buf, size_t *position, uint64_t max_record_bytes, bool check_payloads,
                    int64_t *starts, size_t capacity, size_t *count) {
    while (*position < buf.size) {
        const uint8_t *header = buf.data + *position;
        tfr_span payload;
        if (buf.size - *position < TFR_HEADER_BYTES) return TFR_PARTIAL;
        if (!tfr_header_is_valid(header)) return TFR_BAD_LENGTH;
        if (tfr_load64(header) > max_record_bytes) return TFR_TOO_LARGE;
        if (!tfr_payload_at(buf, *position, &payload)) return TFR_PARTIAL;
        if (*count == capacity) return TFR_FULL;
        if (check_payloads &&
            tfr_masked_crc(payload.data, payload.size) != tfr_load32(payload.data + payload.size))
            return TFR_BAD_PAYLOAD;
        starts[(*count)++] = (int64_t)*position;
        *position += payload.size + TFR_FRAME_BYTES;
    }
    return TFR_OK;
}

bool tfr_scan_all(tfr_span buf, uint64_t max_record_bytes, bool check_payloads, tfr_found *found) {
    while ((found->status = tfr_scan(buf, &found->position, max_record_bytes, check_payloads, found->starts,
                                     found->capacity, &found->count)) == TFR_FULL) {
        size_t capacity = 4 * found->capacity + 64;
        int64_t *grown = realloc(found->starts, capacity * sizeof *grown);
        if (!grown) return false;
        found->starts = grown, found->capacity = capacity;
    }
    return true;
}

size_t tfr_first_header(tfr_span buf) {
    return tfr_find_header((tfr_span){buf.data, buf.size < TFR_SEARCH_BYTES ? buf.size : TFR_SEARCH_BYTES}, 0);
}

size_t tfr_find_header(tfr_span buf, size_t position) {
    for (; buf.size - position >= TFR_HEADER_BYTES; position++) {
        if (buf.data[position + 7]) { /* Jump to where the length's top byte would be zero. */
            const uint8_t *zero = memchr(buf.data + position + 7, 0, buf.size - position - (TFR_HEADER_BYTES - 1));
            if (!zero) break;
            position = (size_t)(zero - buf.data) - 7;
        }
        const uint8_t *header = buf.data + position;
        uint64_t length = tfr_load64(header);
        if (length >> 40 == 0 && (length || tfr_load32(header + 8)) && tfr_header_is_valid(header)) return position;
    }
    return buf.size;
}
