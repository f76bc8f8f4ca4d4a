/* Reading a range of a file, and verifying its records while they are in the processor's cache. */
#ifndef TFR_READ_H
#define TFR_READ_H

#include <sys/stat.h>

#include "framing.h"

typedef struct {
    int fd;
    const char *path; /* if not NULL, it is opened and closed in place of fd */
    uint8_t *buffer;
    size_t size;
    int64_t offset;

    size_t filled;      /* less than size if the file has ended */
    struct stat status; /* after the read */
    tfr_found found;    /* from the first thing that looks like a header */
    double seconds;
} tfr_read;

/* Make a read whose results are zeroed. With `uncached`, drop the range from the page cache first.
 *
 * Threads:  needs no GIL, and may block for ever.
 * Memory:   the caller frees found.starts, also after a failure.
 * Returns:  0, or an errno.
 */
int tfr_read_range(tfr_read *read, uint64_t max_record_bytes, bool uncached);

#endif
