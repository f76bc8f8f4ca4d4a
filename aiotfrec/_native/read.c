#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64 /* as in Python.h, since the binding shares a struct stat with this */
#include "read.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include "workers.h"

#define PIECE_BYTES TFR_SEARCH_BYTES

/* Read a piece if the page cache has it, or else all that is left: slow storage wants large requests. */
static ssize_t read_more(int fd, const tfr_read *read) {
    struct iovec rest = {read->buffer + read->filled, read->size - read->filled};
    off_t offset = (off_t)(read->offset + (int64_t)read->filled);
#ifdef RWF_NOWAIT
    if (rest.iov_len > PIECE_BYTES) {
        ssize_t count = preadv2(fd, &(struct iovec){rest.iov_base, PIECE_BYTES}, 1, offset, RWF_NOWAIT);
        if (count > 0) return count;
    }
#endif
    return pread(fd, rest.iov_base, rest.iov_len < 1 << 30 ? rest.iov_len : 1 << 30, offset);
}

static int read_from(int fd, tfr_read *read, uint64_t max_record_bytes, bool uncached) {
    bool begun = false;
#ifdef POSIX_FADV_DONTNEED
    if (uncached) posix_fadvise(fd, (off_t)read->offset & ~(off_t)4095, (off_t)read->size + 8192, POSIX_FADV_DONTNEED);
#else
    (void)uncached;
#endif
    while (read->filled < read->size) {
        ssize_t count = read_more(fd, read);
        if (count == 0) break;
        if (count < 0 && errno == EINTR) continue;
        if (count < 0) return errno;
        tfr_span data = {read->buffer, read->filled += (size_t)count};
        if (data.size < read->size && data.size < TFR_SEARCH_BYTES) continue;
        if (!begun) read->found.position = tfr_first_header(data), begun = true;
        if (read->found.status > TFR_PARTIAL) continue;
        if (!tfr_scan_all(data, max_record_bytes, true, &read->found)) return ENOMEM;
    }
    return fstat(fd, &read->status) ? errno : 0;
}

int tfr_read_range(tfr_read *read, uint64_t max_record_bytes, bool uncached) {
    double start = tfr_now();
    int fd = read->fd;
    /* A pipe that was put in the file's place must not block. */
    while (read->path && (fd = open(read->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC)) < 0)
        if (errno != EINTR) return errno;
    int error = read_from(fd, read, max_record_bytes, uncached);
    if (read->path) close(fd);
    read->seconds = tfr_now() - start;
    return error;
}
