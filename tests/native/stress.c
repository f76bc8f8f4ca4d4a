/* Runs jobs on workers that share a heap and a schema, and checks what they have read. Meanwhile another thread moves
 * them about, and some jobs are cancelled, get stuck, or outlive their workers. It needs no Python, so it runs under
 * ThreadSanitizer and under qemu.
 *
 *     stress FOLDER [ROUNDS]
 */
#define _GNU_SOURCE
#include <assert.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "framing.h"
#include "ranges.h"
#include "template.h"
#include "values.h"

enum { RECORDS = 3000, DAMAGED = 2900, JOBS = 12, SLOTS = 3, LARGE_BYTES = 20000 };

static uint8_t content[4 << 20];
static size_t offsets[RECORDS + 1];
static tfr_file file;
static const tfr_slot slots[SLOTS] = {
    {.key = {(const uint8_t *)"id", 2}, .kind = TFR_INT64, .count = 1, .width = 8, .max = INT64_MAX},
    {.key = {(const uint8_t *)"tokens", 6}, .kind = TFR_INT64, .layout = TFR_RAGGED, .width = 8, .max = INT64_MAX},
    {.key = {(const uint8_t *)"text", 4}, .kind = TFR_BYTES, .count = 1, .width = sizeof(tfr_span)},
};
static tfr_template templates[SLOTS];
static tfr_schema schema = {slots, SLOTS, (uint32_t[4]){0}, 4, templates, false, false};

static size_t below(size_t limit) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (size_t)(state >> 33) % limit;
}

static size_t token_count(size_t id) { return id % 90; }
static size_t text_size(size_t id) { return id % 50 ? id % 40 : LARGE_BYTES + id; }

static uint8_t *put_varint(uint8_t *p, uint64_t value) {
    for (; value >= 0x80; value >>= 7) *p++ = (uint8_t)(value | 0x80);
    return *p = (uint8_t)value, p + 1;
}

/* Make [start, end) the content of a field, and return the new end. */
static uint8_t *wrap(int number, uint8_t *start, uint8_t *end) {
    uint8_t head[11] = {TFR_TAG(number)};
    size_t size = (size_t)(put_varint(head + 1, (uint64_t)(end - start)) - head);
    memmove(start + size, start, (size_t)(end - start)), memcpy(start, head, size);
    return end + size;
}

static uint8_t *put_record(uint8_t *record, size_t id) {
    uint8_t *p = record;
    for (size_t s = 0; s < SLOTS; s++) {
        uint8_t *entry = p, *value = p = wrap(1, entry, mempcpy(entry, slots[s].key.data, slots[s].key.size));
        for (size_t i = 0; s < 2 && i < (s ? token_count(id) : 1); i++) p = put_varint(p, id * (i + 1));
        if (s == 2) p = (uint8_t *)memset(p, (uint8_t)id, text_size(id)) + text_size(id);
        p = wrap(1, entry, wrap(2, value, wrap(slots[s].kind, value, wrap(1, value, p))));
    }
    return wrap(1, record, p);
}

static void write_file(const char *path) {
    for (size_t id = 0; id < RECORDS; id++) {
        uint8_t *header = content + offsets[id], *payload = header + TFR_HEADER_BYTES;
        uint64_t length = (uint64_t)(put_record(payload, id) - payload);
        memcpy(header, &length, 8), memcpy(header + 8, &(uint32_t){tfr_masked_crc((uint8_t *)&length, 8)}, 4);
        memcpy(payload + length, &(uint32_t){tfr_masked_crc(payload, length) + (id == DAMAGED)}, 4);
        offsets[id + 1] = offsets[id] + length + TFR_FRAME_BYTES;
    }
    struct stat status;
    FILE *out = fopen(path, "wb");
    assert(out && fwrite(content, offsets[RECORDS], 1, out) && !fclose(out) && !stat(path, &status));
    uint64_t modified = (uint64_t)status.st_mtim.tv_sec * 1000000000u + (uint64_t)status.st_mtim.tv_nsec;
    file = (tfr_file){path, offsets[RECORDS], modified, status.st_ino, 0, 0};
}

typedef enum { DECODE, SKIM, KEEP, IN_MEMORY, KINDS } job_kind;

typedef struct {
    tfr_job job;
    job_kind kind;
    size_t first, count;
    tfr_range ranges[2];
    tfr_span spans[RECORDS];
    tfr_table table;
    tfr_reader reader;
    tfr_outcome outcome;
    atomic_bool hangs, has_ended;
} test_job;

static size_t whole_jobs[KINDS];

static void run(tfr_job *job) {
    test_job *self = (test_job *)job;
    if (self->hangs) {
        job->reading_since = tfr_now() - 1000;
        while (self->hangs) usleep(100);
    }
    if (self->kind == SKIM) tfr_skim(&self->reader);
    tfr_skimmed *skimmed = (void *)self->reader.skimmed.data;
    for (size_t i = 0; i < self->reader.skimmed_count; i++) skimmed[i].place = malloc(skimmed[i].hole_size);
    self->outcome = self->kind == IN_MEMORY
                        ? tfr_table_add(&self->table, (tfr_batches){self->spans, self->count, 3, 10, true, NULL}, &job->cancelled)
                        : tfr_read_all(&self->reader);
    self->has_ended = true;
}

static test_job *new_job(tfr_heap *heap) {
    test_job *self = calloc(1, sizeof *self);
    self->job.run = run, self->job.quiet = below(2), self->kind = (job_kind)below(KINDS);
    size_t first = self->first = 1 + below(RECORDS - 1), left = RECORDS - first;
    size_t count = self->count = 1 + below(below(4) && left > 200 ? 200 : left), middle = first + below(count);
    bool guess = below(2);
    self->ranges[0] = (tfr_range){.file = &file, .start = offsets[first] - guess * below(16), .stop = offsets[middle],
                                  .guess = guess, .count = TFR_UNKNOWN};
    self->ranges[1] = (tfr_range){.file = &file, .start = offsets[middle], .stop = offsets[first + count],
                                  .count = below(2) ? TFR_UNKNOWN : first + count - middle};
    for (size_t i = 0; i < count; i++) self->spans[i] = (tfr_span){content + offsets[first + i], file.size - offsets[first + i]};
    self->table = (tfr_table){.schema = &schema, .heap = heap, .limit_bytes = below(4) ? 1 << 24 : 1 << 16,
                              .keeps_text = self->kind != IN_MEMORY};
    assert(tfr_table_init(&self->table));
    self->reader = (tfr_reader){.job = &self->job, .heap = heap, .ranges = self->ranges, .range_count = 2,
                                .max_record_bytes = 1 << 20, .table = self->kind == KEEP ? NULL : &self->table};
    return self;
}

static const void *array(const test_job *self, size_t slot, int which) { return self->table.outputs[slot].arrays[which].data; }

static void check_row(const test_job *self, size_t row) {
    size_t id = self->first + row;
    if (self->kind == KEEP) {
        const uint8_t *frame = self->reader.buffer.data + tfr_load64(self->reader.refs.data + 8 * row);
        assert(!memcmp(frame, content + offsets[id], offsets[id + 1] - offsets[id]));
        return;
    }
    const uint64_t *ids = array(self, 0, TFR_VALUES), *tokens = array(self, 1, TFR_VALUES), *splits = array(self, 1, TFR_ROW_SPLITS);
    assert(ids[row] == id && splits[row + 1] - splits[row] == token_count(id));
    for (size_t i = 0; i < token_count(id); i++) assert(tokens[splits[row] + i] == id * (i + 1));
    tfr_span text = ((const tfr_span *)array(self, 2, TFR_VALUES))[row];
    if (text.data == TFR_PLACED) {
        const tfr_skimmed *record = (const tfr_skimmed *)(const void *)self->reader.skimmed.data + text.size;
        text = (tfr_span){record->place, record->hole_size};
    }
    assert(text.size == text_size(id));
    assert(!text.size || (text.data[0] == (uint8_t)id && !memcmp(text.data, text.data + 1, text.size - 1)));
}

/* A job may give up anywhere, if the machine is slow. What it has taken must be right all the same. */
static void check_and_free(test_job *self) {
    size_t rows = self->kind == KEEP ? self->reader.rows : self->table.rows;
    assert(rows <= self->count && self->outcome != TFR_NO_MEMORY);
    assert(self->kind == IN_MEMORY || self->first > DAMAGED || self->first + rows <= DAMAGED);
    if (!self->job.cancelled && self->has_ended && self->outcome == TFR_DONE) assert(rows == self->count), whole_jobs[self->kind]++;
    for (size_t row = 0; row < rows; row++) check_row(self, row);
    for (size_t i = 0; i < self->reader.skimmed_count; i++) free(((tfr_skimmed *)(void *)self->reader.skimmed.data)[i].place);
    tfr_table_free(&self->table), tfr_reader_free(&self->reader), free(self);
}

static size_t collect(tfr_workers *workers) {
    size_t count = 0;
    for (tfr_job *job = tfr_workers_finished(workers), *next; job; job = next, count++)
        next = job->next, check_and_free((test_job *)job);
    return count;
}

static atomic_bool calling;

/* As a stream's caller does. It never asks for a signal, so one that was lost is not made up for. */
static void *call(void *workers) {
    for (unsigned turn = 0; calling; turn++) tfr_workers_keep_off(workers, turn & 1, turn & 2, false), usleep(200);
    return NULL;
}

static void run_round(size_t round) {
    bool gets_stuck = round % 3 == 1, closes_early = round % 5 == 2;
    tfr_heap *heap = tfr_heap_new(below(2) << 21);
    tfr_workers *workers = tfr_workers_new(1 + below(4));
    pthread_t caller;
    assert(heap && workers && (calling = true) && !pthread_create(&caller, NULL, call, workers));
    test_job *stuck = gets_stuck ? new_job(heap) : NULL;
    if (stuck) {
        stuck->hangs = true;
        assert(!tfr_workers_submit(workers, &stuck->job, true));
        while (!stuck->job.reading_since) usleep(100);
    }
    size_t left = 0;
    while (left < JOBS) {
        tfr_job *group = NULL;
        for (size_t count = 1 + below(3); count--; left++) {
            tfr_job *job = &new_job(heap)->job;
            job->next = group, group = job;
        }
        assert(!tfr_workers_submit(workers, group, below(2)));
        if (!below(8)) group->cancelled = true;
    }
    if (stuck && !closes_early) assert(tfr_workers_stuck(workers, 500) == &stuck->job && !tfr_workers_stuck(workers, 500));
    if (round % 4 == 3) tfr_heap_close(heap);
    for (size_t unwanted = !closes_early ? 0 : stuck ? left : left / 2; left > unwanted;) {
        assert(poll(&(struct pollfd){tfr_workers_descriptor(workers), POLLIN, 0}, 1, 60000) == 1);
        left -= collect(workers);
    }
    tfr_workers_close(workers, stuck && closes_early ? 0.001 : 60);
    calling = false;
    pthread_join(caller, NULL);
    if (stuck) stuck->hangs = false;
    left += gets_stuck;
    while (left -= collect(workers)) usleep(100);
    tfr_workers_free(workers), tfr_heap_release(heap);
}

int main(int count, char **arguments) {
    char path[4096];
    size_t rounds = count > 2 ? (size_t)atoi(arguments[2]) : 150;
    tfr_crc32c_init(), tfr_varint_init(), tfr_template_init();
    tfr_schema_index(&schema);
    snprintf(path, sizeof path, "%s/stress.tfrecord", arguments[1]);
    write_file(path);
    for (size_t round = 0; round < rounds; round++) run_round(round);
    for (int kind = 0; kind < KINDS; kind++) assert(whole_jobs[kind]);
    printf("%zu rounds\n", rounds);
    return unlink(path);
}
