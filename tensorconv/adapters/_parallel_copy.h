/* A list of memcpy calls, split over threads that end before the call returns. No thread outlives
   the call, so a later fork is safe. */

#ifndef TC_PARALLEL_COPY_H
#define TC_PARALLEL_COPY_H

#include <string.h>

/* Starting a thread takes as long as copying 1 to 2 MiB that are in the cache. */
#define TC_BYTES_PER_COPY_THREAD (3 << 20)
#define TC_MAX_COPY_THREADS 8

#ifdef _WIN32

static int tc_count_copy_threads(size_t size) { return 1; }

static void tc_run_in_threads(void *(*run)(void *), void *job, int thread_count) { run(job); }

static void tc_copy_buffers(char **targets, char **sources, size_t *sizes, int count,
                            int thread_count) {
    for (int i = 0; i < count; i++) memcpy(targets[i], sources[i], sizes[i]);
}

#else

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

static int tc_count_copy_threads(size_t size) {
#ifdef __linux__
    cpu_set_t cores;
    long count = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
#else
    long count = sysconf(_SC_NPROCESSORS_ONLN);
#endif
    /* torchrun, Ray and Dask set this variable for processes that share a machine. */
    const char *setting = getenv("OMP_NUM_THREADS");
    long limit = setting == NULL ? 0 : atol(setting);
    if (limit > 0 && limit < count) count = limit;
    if (count > TC_MAX_COPY_THREADS) count = TC_MAX_COPY_THREADS;
    size_t useful_count = size / TC_BYTES_PER_COPY_THREAD;
    return count < 1 ? 1 : (int)((size_t)count < useful_count ? (size_t)count : useful_count);
}

/* Call `run(job)` in up to `thread_count` threads, the caller's included, and wait for them. */
static void tc_run_in_threads(void *(*run)(void *), void *job, int thread_count) {
    pthread_t threads[TC_MAX_COPY_THREADS];
    int started_count = 0;
    while (started_count + 1 < thread_count &&
           pthread_create(&threads[started_count], NULL, run, job) == 0) {
        started_count++;
    }
    run(job);
    while (started_count > 0) pthread_join(threads[--started_count], NULL);
}

/* A thread takes this many bytes at a time, so one that starts late or is preempted does less. */
#define TC_COPY_CHUNK_SIZE (512 << 10)

typedef struct {
    char **targets, **sources;
    size_t *sizes;
    int count;
    size_t next_position; /* The first unclaimed byte, counted over all buffers. Atomic. */
} tc_copy_job;

static void *tc_run_copy_job(void *argument) {
    tc_copy_job *job = argument;
    size_t buffer_position = 0;
    for (int i = 0; i < job->count;) {
        size_t start = __atomic_fetch_add(&job->next_position, TC_COPY_CHUNK_SIZE, __ATOMIC_RELAXED);
        size_t stop = start + TC_COPY_CHUNK_SIZE;
        while (start < stop && i < job->count) {
            size_t buffer_stop = buffer_position + job->sizes[i];
            if (start >= buffer_stop) {
                buffer_position = buffer_stop;
                i++;
                continue;
            }
            size_t offset = start - buffer_position;
            size_t size = (stop < buffer_stop ? stop : buffer_stop) - start;
            memcpy(job->targets[i] + offset, job->sources[i] + offset, size);
            start += size;
        }
    }
    return NULL;
}

static void tc_copy_buffers(char **targets, char **sources, size_t *sizes, int count,
                            int thread_count) {
    if (thread_count <= 1) {
        for (int i = 0; i < count; i++) memcpy(targets[i], sources[i], sizes[i]);
        return;
    }
    tc_copy_job job = {targets, sources, sizes, count, 0};
    tc_run_in_threads(tc_run_copy_job, &job, thread_count);
}

#endif
#endif
