/* A frame is: length (8 bytes), its checksum (4), the payload, its checksum (4). */
#ifndef TFR_FRAMING_H
#define TFR_FRAMING_H

#include "crc32c.h"

#define TFR_HEADER_BYTES 12
#define TFR_FRAME_BYTES 16 /* header and footer */
#define TFR_SEARCH_BYTES (256 * 1024)

typedef enum { TFR_OK, TFR_PARTIAL, TFR_BAD_LENGTH, TFR_BAD_PAYLOAD, TFR_TOO_LARGE, TFR_FULL } tfr_status;

TFR_INLINE bool tfr_header_is_valid(const uint8_t *header) { return tfr_masked_crc(header, 8) == tfr_load32(header + 8); }

/* Locate and checksum the whole records of buf[*position:size].
 *
 * Threads:  needs no GIL; allocates nothing.
 * Memory:   the caller keeps buf unchanged until return, and *position <= size.
 * Input:    untrusted. A length is used only after its checksum passes, and is compared
 *           with the bytes left by subtraction, which cannot overflow.
 * Output:   on every status, header offsets are appended at starts[*count], and *position
 *           is the offset of the first record not returned.
 * Returns:  TFR_OK       buf ended on a record boundary
 *           TFR_PARTIAL  buf ended inside a record; only the caller knows if that is EOF
 *           TFR_FULL     *count reached capacity; call again with more room
 *           TFR_BAD_LENGTH, TFR_BAD_PAYLOAD, TFR_TOO_LARGE   that record is at fault
 */
tfr_status tfr_scan(tfr_span buf, size_t *position, uint64_t max_record_bytes, bool check_payloads,
                    int64_t *starts, size_t capacity, size_t *count);

/* The outcome of scans, in memory from malloc. Start with zeros and a position. */
typedef struct {
    int64_t *starts;
    size_t count, capacity, position;
    tfr_status status; /* never TFR_FULL */
} tfr_found;

/* Scan from found->position on, and make room as it is needed. False if memory ran out. */
bool tfr_scan_all(tfr_span buf, uint64_t max_record_bytes, bool check_payloads, tfr_found *found);

/* Guess where the first record starts, within TFR_SEARCH_BYTES. */
size_t tfr_first_header(tfr_span buf);

/* Return the first offset from `position` on that holds a header with a matching checksum
 * and a length below 2^40, or buf.size if there is none. */
size_t tfr_find_header(tfr_span buf, size_t position);

/* Find the payload of the frame at `start`, without checksums. False if it is not inside buf. */
TFR_INLINE bool tfr_payload_at(tfr_span buf, size_t start, tfr_span *payload) {
    if (start > buf.size || buf.size - start < TFR_FRAME_BYTES) return false;
    uint64_t length = tfr_load64(buf.data + start);
    if (length > buf.size - start - TFR_FRAME_BYTES) return false;
    *payload = (tfr_span){buf.data + start + TFR_HEADER_BYTES, (size_t)length};
    return true;
}

#endif
