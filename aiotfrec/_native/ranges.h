/* A job's own reading of ranges of plain local files. Each slice is verified, and decoded, while it is in the cache.
 *
 * It takes only the ordinary case. At anything else it ends with TFR_UNUSUAL, and Python reads the rest again, so
 * no error is worded here: damage, a failed or slow read, a file that has changed, a huge or flagged record.
 *
 * Threads:  needs no GIL, and may block for ever; `job->reading_since` shows that. It ends early if `job` is cancelled.
 * Memory:   the caller owns the ranges and their files. The reader owns its blocks.
 * Input:    untrusted. A record counts only after its checksums have passed, and its file was then found unchanged.
 */
#ifndef TFR_RANGES_H
#define TFR_RANGES_H

#include "table.h"
#include "workers.h"

#define TFR_UNKNOWN UINT64_MAX

/* A file as it was listed. The times are in nanoseconds, modulo 2^64.
 *
 * With `stretch_bytes` it is read from a cache, whose pieces never change: the bytes at an offset are in a file
 * "OFFSET-SIZE" of the folder that is named by `path` and then offset / stretch_bytes. See _storage/pieces.py. */
typedef struct {
    const char *path;
    uint64_t size, modified, inode, changed;
    uint64_t stretch_bytes;
} tfr_file;

/* The records whose headers start in [start, stop), which is under 2^31 bytes. */
typedef struct {
    const tfr_file *file;
    uint64_t start, stop;
    bool guess;     /* No header is known to be at `start`. Whoever knows where the last range ended must check `begin`. */
    uint64_t count; /* TFR_UNKNOWN; or it has just so many records, which end at `stop`, and is taken whole or not at all */

    uint64_t begin, end; /* of the records that were taken */
    uint64_t rows;
    uint64_t origin; /* without a table: where `begin` is in the buffer */
} tfr_range;

/* A record that was skimmed. `hole` is a large bytes value in it, or is empty. */
typedef struct {
    size_t range;
    uint64_t offset, length;
    size_t hole_start, hole_size; /* counted from the header */
    uint8_t *place;               /* for the caller to set: where the hole's bytes go */
} tfr_skimmed;

typedef struct {
    tfr_job *job;
    tfr_heap *heap;
    tfr_range *ranges;
    size_t range_count;
    uint64_t max_record_bytes;
    tfr_table *table; /* that gets the records, and `keeps_text`; or NULL to leave them in the buffer */

    size_t whole; /* the ranges that were finished. The next may have some rows too. */
    size_t rows;
    tfr_block refs;      /* an int64 for each row: its range << 32 | its header's offset from `begin`; or, without a
                          * table, its header's place in the buffer */
    tfr_block checksums; /* with a table, a uint32 for each row: the one stored after its payload */
    tfr_block buffer;
    size_t kept_bytes;            /* of the buffer */
    uint64_t read_bytes;
    double read_seconds;

    tfr_block skimmed;
    size_t skimmed_count;
    tfr_outcome skim_outcome;
    uint64_t total_bytes, done_bytes;
    const tfr_file *open_file;
    int fd;                           /* of that file or of one of its pieces, or -1 */
    uint64_t piece_start, piece_stop; /* what the open piece has of its file */
} tfr_reader;

/* Set the first six fields, and zero the others. This is optional, and only for a table with bytes values: it walks
 * the headers, so that the caller can make a `place` for each large value before it is read. If the headers are not
 * all in the page cache, it finds nothing. */
void tfr_skim(tfr_reader *reader);

/* Read the ranges in turn, and finish the table. A skimmed record's hole is the placed value with its number. */
tfr_outcome tfr_read_all(tfr_reader *reader);

void tfr_reader_free(tfr_reader *reader);

#endif
