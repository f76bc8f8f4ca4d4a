#ifndef TFR_CRC32C_H
#define TFR_CRC32C_H

#include "common.h"

/* Build the tables and pick the fastest routine that this processor has.
 * Call it once, before any other kernel and before other threads use them. */
void tfr_crc32c_init(void);

/* Continue `crc` (0 to start) over data[0:size]. */
extern uint32_t (*tfr_crc32c)(uint32_t crc, const uint8_t *data, size_t size);

/* The name of the routine behind tfr_crc32c: "sse4.2", "pclmul", "armv8" or "table". */
extern const char *tfr_crc32c_name;

/* The fallback, exported so that tests can hold the others against it. */
uint32_t tfr_crc32c_table(uint32_t crc, const uint8_t *data, size_t size);

/* A checksum as a TFRecord file stores it. */
TFR_INLINE uint32_t tfr_mask_crc(uint32_t crc) { return ((crc >> 15) | (crc << 17)) + 0xa282ead8u; }

TFR_INLINE uint32_t tfr_masked_crc(const uint8_t *data, size_t size) { return tfr_mask_crc(tfr_crc32c(0, data, size)); }

#endif
