/* The quick way through features that are one number each, as a table's are.
 *
 * Up to the number, the bytes of such a map entry follow from the schema and from the number's size. So a look at its
 * first 16 bytes, and at the 16 around the number's start, tells whether it is the entry that came next last time.
 *
 * Threads, memory and input are as in example.h.
 */
#ifndef TFR_TEMPLATE_H
#define TFR_TEMPLATE_H

#include "example.h"

/* Fill a zeroed template. Its `head` stays 0 if the slot is not such a feature. */
void tfr_make_template(const tfr_slot *slot, tfr_template *template);

/* Pick the fastest routine that this processor has. Call it once, like tfr_crc32c_init. */
void tfr_template_init(void);

/* Take entries off the front of `map` into `row`, for as long as each is the `successor` of the one before, in its
 * shortest encoding, and not yet `seen`. The first follows `column`. Adds their number to *found, and returns the
 * column of the last. It may leave any entry to the caller, and always leaves a map's last few bytes. */
extern tfr_column *(*tfr_take_numbers)(tfr_column *column, tfr_span *map, size_t row, size_t *found);

/* The fallback, exported so that tests can hold the other against it. */
tfr_column *tfr_take_numbers_plain(tfr_column *column, tfr_span *map, size_t row, size_t *found);

#endif
