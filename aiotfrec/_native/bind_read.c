/* The binding of the reads. */
#include "binding.h"

#include <errno.h>
#include <stdlib.h>

#include "read.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

/* Some mounts give times that do not fit 64 bits, such as the year 1 or 1601. */
static PyObject *nanoseconds(struct timespec time) {
    long long total;
    if (!__builtin_mul_overflow(time.tv_sec, 1000000000, &total) && !__builtin_add_overflow(total, time.tv_nsec, &total))
        return PyLong_FromLongLong(total);
    PyObject *parts = Py_BuildValue("Lll", (long long)time.tv_sec, 1000000000L, (long)time.tv_nsec);
    PyObject *whole = parts ? PyNumber_Multiply(PyTuple_GetItem(parts, 0), PyTuple_GetItem(parts, 1)) : NULL;
    PyObject *sum = whole ? PyNumber_Add(whole, PyTuple_GetItem(parts, 2)) : NULL;
    Py_XDECREF(parts);
    Py_XDECREF(whole);
    return sum;
}

static bool parse_request(PyObject *request, tfr_read *read, Py_buffer *view) {
    PyObject *source;
    long long offset;
    if (!PyArg_ParseTuple(request, "Ow*L", &source, view, &offset)) return false;
    *read = (tfr_read){.buffer = view->buf, .size = (size_t)view->len, .offset = offset};
    return PyBytes_Check(source) ? PyArg_Parse(source, "y", &read->path) : PyArg_Parse(source, "i", &read->fd);
}

static PyObject *results(const tfr_read *reads, size_t count) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        const struct stat *status = &reads[i].status;
        PyObject *item = Py_BuildValue("n(LNKNK)Nd", (Py_ssize_t)reads[i].filled, (long long)status->st_size,
                                       nanoseconds(status->st_mtim), (unsigned long long)status->st_ino,
                                       nanoseconds(status->st_ctim), (unsigned long long)status->st_nlink,
                                       tfr_found_value(&reads[i].found), reads[i].seconds);
        if (item) PyList_SetItem(list, (Py_ssize_t)i, item);
        else Py_CLEAR(list);
    }
    return list;
}

PyObject *tfr_py_read_ranges(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *requests, *result = NULL;
    unsigned long long max_record_bytes;
    int uncached, error = 0;
    double seconds_left;
    if (!PyArg_ParseTuple(args, "O!Kpd", &PyTuple_Type, &requests, &max_record_bytes, &uncached, &seconds_left))
        return NULL;
    size_t count = (size_t)PyTuple_Size(requests), done = 0;
    tfr_read *reads = PyMem_Calloc(count + 1, sizeof *reads);
    Py_buffer *views = PyMem_Calloc(count + 1, sizeof *views);
    bool good = (reads && views) || PyErr_NoMemory();
    for (size_t i = 0; good && i < count; i++)
        good = parse_request(PyTuple_GetItem(requests, (Py_ssize_t)i), &reads[i], &views[i]);
    if (good) {
        Py_BEGIN_ALLOW_THREADS
        for (; done < count && !error && (!done || seconds_left > 0); seconds_left -= reads[done++].seconds)
            error = tfr_read_range(&reads[done], max_record_bytes, uncached);
        Py_END_ALLOW_THREADS
        errno = error;
        result = !error ? results(reads, done) : error == ENOMEM ? PyErr_NoMemory() : PyErr_SetFromErrno(PyExc_OSError);
    }
    for (size_t i = 0; reads && views && i < count; i++) {
        free(reads[i].found.starts);
        PyBuffer_Release(&views[i]);
    }
    PyMem_Free(reads);
    PyMem_Free(views);
    return result;
}
