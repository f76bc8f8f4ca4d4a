#define _GNU_SOURCE
#include "workers.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    tfr_job *first, **end;
} queue;

typedef struct thread {
    tfr_workers *workers;
    pthread_t id;
    tfr_job *job;
    bool abandoned; /* It is detached, and ends after its job. */
    bool ended;
    struct thread *next;
} thread;

struct tfr_workers {
    pthread_mutex_t lock;
    pthread_cond_t work, ending;
    queue urgent, waiting, finished;
    thread *threads; /* without the abandoned ones */
    size_t count, most, idle, queued, groups;
    size_t holds; /* the owner, and each thread */
    bool closed, quiet, signalled;
    int pipe[2];
#ifdef __linux__
    cpu_set_t allowed;
    int avoided;
#endif
};

double tfr_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void push(queue *jobs, tfr_job *job) {
    job->next = NULL, *jobs->end = job, jobs->end = &job->next;
}

static tfr_job *pop(queue *jobs) {
    tfr_job *job = jobs->first;
    if (job && !(jobs->first = job->next)) jobs->end = &jobs->first;
    return job;
}

static tfr_job *next_job(tfr_workers *self) {
    tfr_job *job = pop(self->urgent.first ? &self->urgent : &self->waiting);
    self->queued -= job != NULL;
    return job;
}

static void unlock_and_release(tfr_workers *self) {
    bool last = !--self->holds;
    pthread_mutex_unlock(&self->lock);
    if (!last) return;
    pthread_mutex_destroy(&self->lock), pthread_cond_destroy(&self->work), pthread_cond_destroy(&self->ending);
    free(self);
}

/* Groups are queued whole and in order, so the rest of one is running, or at the front of a queue. */
static bool group_is_done(const tfr_workers *self, size_t group) {
    for (const thread *other = self->threads; other; other = other->next)
        if (other->job && other->job->group == group) return false;
    const tfr_job *urgent = self->urgent.first, *waiting = self->waiting.first;
    return !(urgent && urgent->group == group) && !(waiting && waiting->group == group);
}

static void wake_owner(tfr_workers *self) {
    if (!self->closed && !self->signalled) self->signalled = write(self->pipe[1], "", 1) == 1;
}

static void *work(void *argument) {
    thread *me = argument;
    tfr_workers *self = me->workers;
#ifdef __linux__
    pthread_setname_np(pthread_self(), "aiotfrec-job");
    /* This policy only keeps a thread that wakes from pushing another off its core. */
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &(struct sched_param){0});
#endif
    pthread_mutex_lock(&self->lock);
    while (!self->closed && !me->abandoned) {
        tfr_job *job = me->job = next_job(self);
        if (!job) {
            self->idle++, pthread_cond_wait(&self->work, &self->lock), self->idle--;
            continue;
        }
        pthread_mutex_unlock(&self->lock);
        job->run(job);
        pthread_mutex_lock(&self->lock);
        me->job = NULL;
        push(&self->finished, job);
        if (!(self->quiet && job->quiet) && group_is_done(self, job->group)) wake_owner(self);
    }
    if (me->abandoned) free(me);
    else me->ended = true, pthread_cond_signal(&self->ending);
    unlock_and_release(self);
    return NULL;
}

static void set_affinity(const tfr_workers *self, const thread *one) {
#ifdef __linux__
    cpu_set_t cores = self->allowed;
    if (self->avoided >= 0) CPU_CLR((size_t)self->avoided, &cores);
    if (CPU_COUNT(&cores)) pthread_setaffinity_np(one->id, sizeof cores, &cores);
#else
    (void)self, (void)one;
#endif
}

/* Start a thread for each job that no idle one will take. Returns 0, or an errno if there is none at all. */
static int staff(tfr_workers *self, size_t jobs) {
    int error = 0;
    for (size_t able = self->idle; !error && able < jobs && self->count < self->most; able++) {
        thread *one = calloc(1, sizeof *one);
        sigset_t all, before;
        if (!one) return self->count ? 0 : ENOMEM;
        *one = (thread){.workers = self, .next = self->threads};
        sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, &before);
        error = pthread_create(&one->id, NULL, work, one);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        if (error) free(one);
        else self->threads = one, self->count++, self->holds++, set_affinity(self, one);
    }
    return self->count ? 0 : error;
}

static void abandon(tfr_workers *self, thread **link) {
    thread *one = *link;
    *link = one->next, self->count--;
    one->abandoned = true;
    pthread_detach(one->id);
}

tfr_workers *tfr_workers_new(size_t threads) {
    tfr_workers *self = calloc(1, sizeof *self);
    if (!self || pipe(self->pipe)) return free(self), NULL;
    for (int end = 0; end < 2; end++) fcntl(self->pipe[end], F_SETFD, FD_CLOEXEC), fcntl(self->pipe[end], F_SETFL, O_NONBLOCK);
    pthread_mutex_init(&self->lock, NULL), pthread_cond_init(&self->work, NULL), pthread_cond_init(&self->ending, NULL);
    self->urgent.end = &self->urgent.first, self->waiting.end = &self->waiting.first;
    self->finished.end = &self->finished.first;
    self->most = threads, self->holds = 1;
#ifdef __linux__
    self->avoided = -1;
    sched_getaffinity(0, sizeof self->allowed, &self->allowed); /* If it fails, the set stays empty, and is not used. */
#endif
    return self;
}

int tfr_workers_descriptor(const tfr_workers *self) { return self->pipe[0]; }

int tfr_workers_submit(tfr_workers *self, tfr_job *jobs, bool urgent) {
    size_t count = 0;
    for (tfr_job *job = jobs; job; job = job->next) count++;
    pthread_mutex_lock(&self->lock);
    int error = staff(self, self->queued + count);
    self->groups++;
    for (tfr_job *next; !error && jobs; jobs = next) {
        next = jobs->next, jobs->group = self->groups;
        push(urgent ? &self->urgent : &self->waiting, jobs), self->queued++;
    }
    pthread_mutex_unlock(&self->lock);
    if (count > 1) pthread_cond_broadcast(&self->work);
    else pthread_cond_signal(&self->work);
    return error;
}

tfr_job *tfr_workers_finished(tfr_workers *self) {
    char byte;
    pthread_mutex_lock(&self->lock);
    if (self->signalled && !self->closed) self->signalled = read(self->pipe[0], &byte, 1) != 1;
    tfr_job *jobs = self->finished.first;
    self->finished = (queue){NULL, &self->finished.first};
    pthread_mutex_unlock(&self->lock);
    return jobs;
}

tfr_job *tfr_workers_stuck(tfr_workers *self, double seconds) {
    tfr_job *job = NULL;
    pthread_mutex_lock(&self->lock);
    for (thread **link = &self->threads; *link && !job;) {
        double since = (*link)->job ? (*link)->job->reading_since : 0;
        if (since && tfr_now() - since >= seconds) atomic_store(&(job = (*link)->job)->cancelled, true), abandon(self, link);
        else link = &(*link)->next;
    }
    staff(self, self->queued);
    pthread_mutex_unlock(&self->lock);
    return job;
}

int tfr_workers_keep_off(tfr_workers *self, bool wanted, bool quiet, bool wake) {
    int core = -1;
    pthread_mutex_lock(&self->lock);
#ifdef __linux__
    core = wanted ? sched_getcpu() : -1;
    if (core != self->avoided && !self->closed) {
        self->avoided = core;
        for (const thread *one = self->threads; one; one = one->next) set_affinity(self, one);
    }
#endif
    self->quiet = quiet;
    if (wake || (!quiet && self->finished.first)) wake_owner(self);
    pthread_mutex_unlock(&self->lock);
    return core;
}

void tfr_workers_close(tfr_workers *self, double seconds) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    long long nanoseconds = deadline.tv_nsec + (long long)(seconds * 1e9);
    deadline.tv_sec += nanoseconds / 1000000000, deadline.tv_nsec = nanoseconds % 1000000000;
    pthread_mutex_lock(&self->lock);
    if (!self->closed) close(self->pipe[0]), close(self->pipe[1]);
    self->closed = true;
    for (tfr_job *job; (job = next_job(self));) push(&self->finished, job);
    for (thread *one = self->threads; one; one = one->next)
        if (one->job) one->job->cancelled = true;
    pthread_cond_broadcast(&self->work);
    for (thread *one; (one = self->threads);) {
        while (!one->ended && !pthread_cond_timedwait(&self->ending, &self->lock, &deadline)) {}
        if (one->ended) self->threads = one->next, pthread_join(one->id, NULL), free(one);
        else abandon(self, &self->threads);
    }
    pthread_mutex_unlock(&self->lock);
}

void tfr_workers_free(tfr_workers *self) {
    pthread_mutex_lock(&self->lock);
    unlock_and_release(self);
}
