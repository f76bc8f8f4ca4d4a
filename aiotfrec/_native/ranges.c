#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include "ranges.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "crc32c.h"
#include "framing.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

#define COLD_BYTES (2 << 20)     /* Storage wants large requests. */
#define OVERHANG_BYTES 4096      /* read past a range's stop, for the rest of its last record */
#define LARGE_BYTES (16 * 1024)  /* of a record that is read by itself, and of a value that is read into place */
#define HEAD_BYTES 2048
#define PATIENCE_SECONDS 0.02    /* and so many for each byte: */
#define SECONDS_PER_BYTE 4e-9

static size_t least(uint64_t a, uint64_t b) { return (size_t)(a < b ? a : b); }

static double begin_call(tfr_reader *self) {
    double now = tfr_now();
    atomic_store_explicit(&self->job->reading_since, now, memory_order_relaxed);
    return now;
}

/* False if the job should give up. Slow storage is for the readers that keep many requests in flight. */
static bool end_call(tfr_reader *self, double began, ssize_t bytes) {
    atomic_store_explicit(&self->job->reading_since, 0, memory_order_relaxed);
    self->read_seconds += tfr_now() - began, self->read_bytes += bytes > 0 ? (uint64_t)bytes : 0;
    return bytes >= 0 && !self->job->cancelled &&
           self->read_seconds < PATIENCE_SECONDS + SECONDS_PER_BYTE * (double)self->read_bytes;
}

static void close_file(tfr_reader *self) {
    if (!self->open_file) return;
    double began = begin_call(self);
    if (self->fd >= 0) close(self->fd);
    self->open_file = NULL;
    end_call(self, began, 0);
}

static bool open_file(tfr_reader *self, const tfr_file *file) {
    if (self->open_file == file) return true;
    close_file(self);
    if (file->stretch_bytes) return self->open_file = file, self->fd = -1, self->piece_stop = 0, true;
    double began = begin_call(self);
    self->fd = open(file->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC); /* A pipe in the file's place must not block. */
    self->open_file = self->fd < 0 ? NULL : file;
    return end_call(self, began, self->fd < 0 ? -1 : HEAD_BYTES); /* Tiny files cost more than their size. */
}

/* Have the piece open that holds an offset of the open file. */
static bool open_piece(tfr_reader *self, uint64_t offset) {
    if (self->piece_start <= offset && offset < self->piece_stop) return true;
    if (self->fd >= 0) close(self->fd);
    self->fd = -1, self->piece_stop = 0;
    char path[PATH_MAX], *end;
    unsigned long long stretch = offset / self->open_file->stretch_bytes;
    DIR *folder = snprintf(path, sizeof path, "%s%llu", self->open_file->path, stretch) < (int)sizeof path ? opendir(path) : NULL;
    for (struct dirent *entry; folder && self->fd < 0 && (entry = readdir(folder));) {
        uint64_t start = strtoull(entry->d_name, &end, 10), size = *end == '-' ? strtoull(end + 1, &end, 10) : 0;
        if (*end || start > offset || offset - start >= size) continue;
        self->fd = openat(dirfd(folder), entry->d_name, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
        if (self->fd >= 0) self->piece_start = start, self->piece_stop = start + size;
    }
    if (folder) closedir(folder);
    return self->fd >= 0;
}

static ssize_t read_fd(int fd, const struct iovec *parts, int count, uint64_t offset, bool cached_only) {
#ifdef RWF_NOWAIT
    if (cached_only) return preadv2(fd, parts, count, (off_t)offset, RWF_NOWAIT);
#endif
    return cached_only ? 0 : preadv(fd, parts, count, (off_t)offset);
}

static ssize_t read_pieces(tfr_reader *self, const struct iovec *parts, int count, uint64_t offset, bool cached_only) {
    uint64_t at = offset;
    for (int i = 0; i < count; i++)
        for (struct iovec left = parts[i]; left.iov_len;) {
            if (!open_piece(self, at)) return (ssize_t)(at - offset);
            struct iovec part = {left.iov_base, least(left.iov_len, self->piece_stop - at)};
            ssize_t got = read_fd(self->fd, &part, 1, at - self->piece_start, cached_only);
            if (got <= 0) return (ssize_t)(at - offset);
            at += (uint64_t)got, left = (struct iovec){(char *)left.iov_base + got, left.iov_len - (size_t)got};
        }
    return (ssize_t)(at - offset);
}

/* Read from the open file; if `cached_only`, what the page cache has. Returns the bytes, or 0 to give up. */
static size_t read_at(tfr_reader *self, const struct iovec *parts, int count, uint64_t offset, bool cached_only) {
    double began = begin_call(self);
    ssize_t got = self->open_file->stretch_bytes ? read_pieces(self, parts, count, offset, cached_only)
                                                 : read_fd(self->fd, parts, count, offset, cached_only);
    return end_call(self, began, got) ? (size_t)got : 0;
}

static uint64_t nanoseconds(struct timespec time) { return (uint64_t)time.tv_sec * 1000000000u + (uint64_t)time.tv_nsec; }

static bool is_unchanged(tfr_reader *self) {
    const tfr_file *file = self->open_file;
    if (file->stretch_bytes) return true;
    struct stat status;
    double began = begin_call(self);
    int failed = fstat(self->fd, &status);
    end_call(self, began, 0);
    /* Some mounts make up inode numbers, so a new one alone means nothing. */
    return !failed && (uint64_t)status.st_size == file->size && nanoseconds(status.st_mtim) == file->modified &&
           (status.st_ino == file->inode || nanoseconds(status.st_ctim) == file->changed);
}

/* Add to the buffer's first `used` bytes: `size` from the page cache, or else up to `most`. Returns how many, or 0. */
static size_t read_more(tfr_reader *self, size_t used, uint64_t offset, size_t size, size_t most) {
    if (!size || !tfr_block_reserve(self->heap, &self->buffer, used, used + size, 1)) return 0;
    size_t cached = read_at(self, &(struct iovec){self->buffer.data + used, size}, 1, offset, true);
    if (cached || !tfr_block_reserve(self->heap, &self->buffer, used, used + (most = most > size ? most : size), 1)) return cached;
    return read_at(self, &(struct iovec){self->buffer.data + used, most}, 1, offset, false);
}

/* Open a range's file, and set where it begins. */
static bool enter(tfr_reader *self, tfr_range *range) {
    if (!open_file(self, range->file)) return false;
    size_t kept = self->kept_bytes;
    for (range->begin = range->start; range->guess && range->begin < range->stop;) {
        size_t size = least(LARGE_BYTES, range->file->size - range->begin);
        size_t got = read_more(self, kept, range->begin, size, size);
        if (got < TFR_HEADER_BYTES || range->begin - range->start > self->max_record_bytes) return false;
        size_t found = tfr_find_header((tfr_span){self->buffer.data + kept, got}, 0);
        range->begin += found < got ? found : got - (TFR_HEADER_BYTES - 1);
        if (found < got) break;
    }
    range->end = range->begin, range->origin = kept;
    return true;
}

/* Take verified records, which follow the range's last. `starts` are their headers' places in the buffer. */
static tfr_outcome take(tfr_reader *self, tfr_range *range, const int64_t *starts, size_t count, size_t end, tfr_slice slice) {
    tfr_span records[TFR_SLICE_RECORDS];
    uint8_t flags[TFR_SLICE_RECORDS];
    size_t rows = self->rows, bytes = end - (size_t)starts[0];
    double growth = 1.06 * (double)self->total_bytes / (double)(self->done_bytes + bytes);
    if (!tfr_block_reserve(self->heap, &self->refs, 8 * rows, 8 * (rows + count), growth)) return TFR_NO_MEMORY;
    int64_t *refs = (int64_t *)(void *)self->refs.data + rows;
    if (self->table) {
        if (!tfr_block_reserve(self->heap, &self->checksums, 4 * rows, 4 * (rows + count), growth)) return TFR_NO_MEMORY;
        int64_t shift = (int64_t)((uint64_t)(range - self->ranges) << 32 | (range->end - range->begin)) - starts[0];
        for (size_t i = 0; i < count; i++) {
            const uint8_t *header = self->buffer.data + starts[i];
            records[i] = (tfr_span){header + TFR_HEADER_BYTES, (size_t)tfr_load64(header)};
            memcpy(self->checksums.data + 4 * (rows + i), records[i].data + records[i].size, 4);
            refs[i] = starts[i] + shift;
        }
        slice.records = records, slice.count = count, slice.bytes = bytes, slice.growth = growth;
        slice.flags = memset(flags, 0, count);
        tfr_outcome outcome = tfr_table_append(self->table, &slice, ~0u);
        if (outcome) return outcome;
    } else {
        memcpy(refs, starts, 8 * count);
        self->kept_bytes = end;
    }
    self->rows += count, self->done_bytes += bytes, range->rows += count, range->end += bytes;
    return TFR_DONE;
}

/* How much to read at `offset`, when the buffer has `rest` of the next record. Large records are read one by one. */
static size_t next_read(const tfr_range *range, uint64_t offset, tfr_span rest, size_t usual) {
    bool counted = range->count != TFR_UNKNOWN;
    uint64_t last = counted ? range->stop : range->file->size, length = rest.size < TFR_HEADER_BYTES ? 0 : tfr_load64(rest.data);
    size_t missing = length ? (size_t)length + TFR_FRAME_BYTES + TFR_HEADER_BYTES - rest.size : 0;
    usual = least(usual, (offset < range->stop ? range->stop - offset : 0) + OVERHANG_BYTES);
    return offset < last ? least(last - offset, missing > usual || (missing > usual / 4 && missing > LARGE_BYTES) ? missing : usual) : 0;
}

static tfr_outcome walk(tfr_reader *self, tfr_range *range) {
    int64_t starts[TFR_SLICE_RECORDS];
    size_t slice_bytes = tfr_slice_bytes(self->table ? self->table->schema->slot_count : 256);
    if (self->table) slice_bytes = least(slice_bytes, self->table->limit_bytes / 16 + OVERHANG_BYTES);
    size_t at = self->kept_bytes, have = at; /* Both are places in the buffer, and `at` is that of range->end. */
    while (range->end < range->stop) {
        size_t count = 0, end = at, stop = at + (size_t)(range->stop - range->end);
        tfr_status status = tfr_scan((tfr_span){self->buffer.data, have}, &end, self->max_record_bytes, true, starts, TFR_SLICE_RECORDS, &count);
        while (count && (size_t)starts[count - 1] >= stop) end = (size_t)starts[--count];
        tfr_outcome outcome = count ? take(self, range, starts, count, end, (tfr_slice){0}) : TFR_DONE;
        if (outcome || (at = end) >= stop) return outcome;
        if (status == TFR_FULL) continue;
        if (status > TFR_PARTIAL) return TFR_UNUSUAL;
        if (self->table && at) memmove(self->buffer.data, self->buffer.data + at, have - at), have -= at, at = 0;
        uint64_t offset = range->end + (have - at);
        tfr_span rest = {have > at ? self->buffer.data + at : NULL, have - at};
        size_t got = read_more(self, have, offset, next_read(range, offset, rest, slice_bytes), next_read(range, offset, rest, COLD_BYTES));
        if (!got) return TFR_UNUSUAL;
        have += got;
    }
    return TFR_DONE;
}

/* Read the skimmed records of a range, from number *next on, each with its hole into its place. */
static tfr_outcome walk_skimmed(tfr_reader *self, tfr_range *range, size_t *next) {
    const tfr_skimmed *all = (const void *)self->skimmed.data;
    for (; *next < self->skimmed_count && self->ranges + all[*next].range == range; ++*next) {
        const tfr_skimmed *record = &all[*next];
        size_t size = (size_t)record->length + TFR_FRAME_BYTES, after = record->hole_start + record->hole_size;
        if (!tfr_block_reserve(self->heap, &self->buffer, 0, size, 2)) return TFR_NO_MEMORY;
        uint8_t *frame = self->buffer.data;
        struct iovec parts[] = {{frame, record->hole_start}, {record->place, record->hole_size}, {frame + after, size - after}};
        if (read_at(self, parts, 3, record->offset, false) != size || record->offset != range->end) return TFR_UNUSUAL;
        uint32_t crc = tfr_crc32c(0, frame + TFR_HEADER_BYTES, record->hole_start - TFR_HEADER_BYTES);
        if (record->hole_size) crc = tfr_crc32c(crc, record->place, record->hole_size);
        crc = tfr_crc32c(crc, frame + after, size - after - 4);
        if (!tfr_header_is_valid(frame) || tfr_load64(frame) != record->length || tfr_mask_crc(crc) != tfr_load32(frame + size - 4))
            return TFR_UNUSUAL;
        /* The table refuses the record unless the hole is just one bytes value, so nothing in it was looked at. */
        tfr_slice slice = {.hole = {frame + record->hole_start, record->hole_size}, .placed = *next};
        tfr_outcome outcome = take(self, range, &(int64_t){0}, 1, size, slice);
        if (outcome) return outcome;
    }
    return range->end < range->stop ? (self->skim_outcome ? self->skim_outcome : TFR_UNUSUAL) : TFR_DONE;
}

/* Look at the record at range->end, which is not verified yet. False if the page cache lacks it. */
static bool skim_record(tfr_reader *self, const tfr_range *range, tfr_skimmed *record) {
    uint8_t head[HEAD_BYTES];
    size_t got = read_at(self, &(struct iovec){head, sizeof head}, 1, range->end, true);
    *record = (tfr_skimmed){(size_t)(range - self->ranges), range->end, TFR_UNKNOWN, TFR_HEADER_BYTES, 0, NULL};
    if (got < TFR_HEADER_BYTES) return false;
    if (!tfr_header_is_valid(head) || tfr_load64(head) > self->max_record_bytes) return true;
    record->length = tfr_load64(head);
    tfr_span payload = {head + TFR_HEADER_BYTES, (size_t)record->length};
    tfr_span value = tfr_large_value(self->table->schema, payload, got - TFR_HEADER_BYTES, LARGE_BYTES);
    if (value.size) record->hole_start = (size_t)(value.data - head), record->hole_size = value.size;
    return true;
}

static tfr_outcome skim_ranges(tfr_reader *self) {
    size_t bytes = 0;
    for (tfr_range *range = self->ranges; range < self->ranges + self->range_count; range++) {
        if (!enter(self, range)) return TFR_UNUSUAL;
        while (range->end < range->stop) {
            size_t used = self->skimmed_count * sizeof(tfr_skimmed);
            if (!tfr_block_reserve(self->heap, &self->skimmed, used, used + sizeof(tfr_skimmed), 4)) return TFR_NO_MEMORY;
            tfr_skimmed *record = (void *)(self->skimmed.data + used);
            if (!skim_record(self, range, record)) return self->skimmed_count = 0, TFR_DONE;
            if (record->length == TFR_UNKNOWN || record->length > range->file->size - range->end) return TFR_UNUSUAL;
            if ((bytes += record->hole_size + TFR_OBJECT_BYTES) > self->table->limit_bytes) return TFR_NO_ROOM;
            self->skimmed_count++, range->end += record->length + TFR_FRAME_BYTES;
        }
    }
    return TFR_DONE;
}

void tfr_skim(tfr_reader *self) {
    self->skim_outcome = skim_ranges(self);
    close_file(self);
}

tfr_outcome tfr_read_all(tfr_reader *self) {
    tfr_outcome outcome = TFR_DONE;
    size_t next_skimmed = 0;
    for (size_t r = 0; r < self->range_count; r++) {
        tfr_range *range = &self->ranges[r];
        range->begin = range->end = range->start;
        self->total_bytes += range->stop > range->start ? range->stop - range->start : 0;
    }
    size_t expected = self->table ? 2 * tfr_slice_bytes(0) : (size_t)self->total_bytes + OVERHANG_BYTES * self->range_count;
    if (!tfr_block_reserve(self->heap, &self->buffer, 0, expected + (self->table ? 0 : expected / 32), 1)) outcome = TFR_NO_MEMORY;
    while (!outcome && self->whole < self->range_count) {
        tfr_range *range = &self->ranges[self->whole];
        if (!enter(self, range)) {
            range->begin = range->end = range->start, outcome = TFR_UNUSUAL;
            break;
        }
        outcome = self->skimmed_count ? walk_skimmed(self, range, &next_skimmed) : walk(self, range);
        bool counted = range->count != TFR_UNKNOWN, valid = is_unchanged(self);
        if (!valid || (counted && !outcome && (range->rows != range->count || range->end != range->stop))) outcome = TFR_UNUSUAL;
        if (!outcome) self->whole++;
        else if (counted || !valid) self->rows -= (size_t)range->rows, range->rows = 0, range->end = range->begin;
    }
    close_file(self);
    if (self->table) tfr_table_finish(self->table, self->rows), tfr_block_free(&self->buffer);
    return outcome;
}

void tfr_reader_free(tfr_reader *self) {
    tfr_block_free(&self->refs), tfr_block_free(&self->checksums), tfr_block_free(&self->buffer), tfr_block_free(&self->skimmed);
}
