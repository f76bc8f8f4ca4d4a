/* Threads that run jobs, and know nothing of Python.
 *
 * Threads:  one owner at a time calls all but tfr_workers_keep_off, which any thread may call until the workers
 *           are freed. The threads block all signals, and only their own affinity is ever changed.
 *           The child of a fork must not use or free workers that it has inherited.
 * Memory:   a job belongs to the workers from its submission until tfr_workers_finished returns it. One that is
 *           stuck in a read when they are closed is never returned, and its memory must be left alone.
 */
#ifndef TFR_WORKERS_H
#define TFR_WORKERS_H

#include <stdatomic.h>

#include "common.h"

typedef struct tfr_job {
    void (*run)(struct tfr_job *job);
    atomic_bool cancelled;          /* Nobody wants the result. `run` looks at it between slices. */
    _Atomic double reading_since;   /* by tfr_now, while `run` is in a call that may block for ever; else 0 */
    bool quiet;                     /* See tfr_workers_keep_off. */
    struct tfr_job *next;           /* The rest is the workers'. */
    size_t group;
} tfr_job;

typedef struct tfr_workers tfr_workers;

/* Seconds on a monotonic clock. */
double tfr_now(void);

/* Threads start as they are needed, up to `threads`. NULL, with errno set, on failure. */
tfr_workers *tfr_workers_new(size_t threads);

/* A descriptor that is readable once all jobs of some submission have finished. */
int tfr_workers_descriptor(const tfr_workers *workers);

/* Queue a list of jobs. `urgent` ones go before all others that wait. Returns 0, or an errno if no thread can
 * be started, and then nothing was queued. */
int tfr_workers_submit(tfr_workers *workers, tfr_job *jobs, bool urgent);

/* Return the list of the jobs that have finished since the last call. */
tfr_job *tfr_workers_finished(tfr_workers *workers);

/* Cancel and return one job that has been in a read for `seconds`, and let another thread take its place.
 * The job still belongs to the workers. NULL if there is none. */
tfr_job *tfr_workers_stuck(tfr_workers *workers, double seconds);

/* Say how to stay out of the calling thread's way. If `wanted`, the threads keep off its core, on Linux; that core is
 * returned, or else -1. While `quiet`, jobs that are so too finish without a signal. `wake` signals now. */
int tfr_workers_keep_off(tfr_workers *workers, bool wanted, bool quiet, bool wake);

/* Cancel all jobs, and wait up to `seconds` for the threads. Only tfr_workers_finished may follow. */
void tfr_workers_close(tfr_workers *workers, double seconds);

/* After closing. A thread that was left behind frees the last of it. */
void tfr_workers_free(tfr_workers *workers);

#endif
