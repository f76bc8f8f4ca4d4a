/* The binding of the packing, permuting and mixing kernels. */
#include "binding.h"
#include "packing.h"
#include "permute.h"

static size_t count_of(const Py_buffer *view) { return (size_t)view->len / 8; }

/* Release the views, and return `result`; or, if there is none and no error is set, raise ValueError. */
static PyObject *finish(PyObject *result, Py_buffer *views, size_t count) {
    for (size_t i = 0; i < count; i++) PyBuffer_Release(&views[i]);
    if (!result && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "the sizes do not match the buffers");
    return result;
}

PyObject *tfr_py_best_fit(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { SIZES, WIDTHS, BINS, VIEWS };
    Py_buffer v[VIEWS];
    long long max_segments;
    if (!PyArg_ParseTuple(args, "y*y*Lw*", &v[SIZES], &v[WIDTHS], &max_segments, &v[BINS])) return NULL;
    const int64_t *sizes = v[SIZES].buf, *widths = v[WIDTHS].buf;
    size_t items = count_of(&v[BINS]), columns = count_of(&v[WIDTHS]);
    bool valid = columns && count_of(&v[SIZES]) == items * columns && widths[0] >= 0 && widths[0] <= INT32_MAX;
    for (size_t i = 0; valid && i < items * columns; i++) valid = sizes[i] >= 0 && sizes[i] <= widths[i % columns];
    if (!valid) return finish(NULL, v, VIEWS);
    PyThreadState *state = tfr_unlock_for(64 * items);
    int64_t count = tfr_best_fit(sizes, items, widths, columns, max_segments, v[BINS].buf);
    tfr_relock(state);
    return finish(count < 0 ? PyErr_NoMemory() : PyLong_FromLongLong(count), v, VIEWS);
}

PyObject *tfr_py_fill_packed(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { SEGMENTS, SPLITS, VALUES, IDS, POSITIONS, VIEWS };
    Py_buffer v[VIEWS];
    PyObject *parts;
    if (!PyArg_ParseTuple(args, "O!y*y*w*w*w*", &PyTuple_Type, &parts, &v[SEGMENTS], &v[SPLITS], &v[VALUES], &v[IDS],
                          &v[POSITIONS]))
        return NULL;
    size_t count = (size_t)PyTuple_Size(parts), held = 0, rows = count_of(&v[SPLITS]) - 1, cells = (size_t)v[IDS].len / 4;
    if (count_of(&v[SPLITS]) < 2 || !cells || cells / rows > INT32_MAX || v[POSITIONS].len != v[IDS].len)
        return finish(NULL, v, VIEWS);
    Py_buffer *views = PyMem_Calloc(count + 1, sizeof *views);
    tfr_span *buffers = PyMem_Calloc(count + 1, sizeof *buffers);
    PyObject *result = views && buffers ? NULL : PyErr_NoMemory();
    for (; views && buffers && held < count; held++) {
        if (PyObject_GetBuffer(PyTuple_GetItem(parts, (Py_ssize_t)held), &views[held], PyBUF_SIMPLE) < 0) break;
        buffers[held] = tfr_span_of(&views[held]);
    }
    if (!PyErr_Occurred()) {
        PyThreadState *state = tfr_unlock_for((size_t)v[VALUES].len + 8 * cells);
        bool done = tfr_fill_packed(buffers, count, v[SEGMENTS].buf, count_of(&v[SEGMENTS]) / 3, v[SPLITS].buf, rows,
                                    cells / rows, (size_t)v[VALUES].len / cells, v[VALUES].buf, v[IDS].buf, v[POSITIONS].buf);
        tfr_relock(state);
        if (done) result = Py_NewRef(Py_None);
    }
    result = finish(result, views, held);
    PyMem_Free(views), PyMem_Free(buffers);
    return finish(result, v, VIEWS);
}

PyObject *tfr_py_gather(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *arrays;
    Py_buffer rows;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(args, "O!ny*", &PyTuple_Type, &arrays, &length, &rows)) return NULL;
    const int64_t *numbers = rows.buf;
    size_t count = count_of(&rows), total = (size_t)PyTuple_Size(arrays), held = 0, bytes = 0;
    bool valid = length > 0 && total % 2 == 0;
    for (size_t i = 0; valid && i < count; i++) valid = numbers[i] >= 0 && numbers[i] < length;
    Py_buffer *views = valid ? PyMem_Calloc(total + 1, sizeof *views) : NULL;
    if (!views) return finish(valid ? PyErr_NoMemory() : NULL, &rows, 1);
    for (; held < total; held++)
        if (PyObject_GetBuffer(PyTuple_GetItem(arrays, (Py_ssize_t)held), &views[held], held % 2 ? PyBUF_WRITABLE : PyBUF_SIMPLE) < 0)
            break;
    valid = held == total;
    for (size_t i = 0; valid && i < total; i += 2) {
        valid = (size_t)views[i + 1].len == count * (size_t)(views[i].len / length);
        bytes += (size_t)views[i + 1].len;
    }
    if (valid) {
        PyThreadState *state = tfr_unlock_for(bytes);
        for (size_t i = 0; i < total; i += 2)
            tfr_gather(views[i].buf, (size_t)(views[i].len / length), numbers, count, views[i + 1].buf);
        tfr_relock(state);
    }
    PyObject *result = finish(valid ? Py_NewRef(Py_None) : NULL, views, held);
    PyMem_Free(views);
    return finish(result, &rows, 1);
}

PyObject *tfr_py_permute(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { OUT, VALUES, VIEWS };
    Py_buffer v[VIEWS] = {0};
    unsigned long long seed;
    if (!PyArg_ParseTuple(args, "Kw*|y*", &seed, &v[OUT], &v[VALUES])) return NULL;
    if (v[VALUES].obj && v[VALUES].len != v[OUT].len) return finish(NULL, v, VIEWS);
    uint64_t *out = v[OUT].buf;
    const uint64_t *values = v[VALUES].buf;
    size_t count = count_of(&v[OUT]);
    PyThreadState *state = tfr_unlock_for(128 * count);
    bool done = tfr_permutation(seed, out, count);
    for (size_t i = 0; done && values && i < count; i++) out[i] = values[out[i]];
    tfr_relock(state);
    return finish(done ? Py_NewRef(Py_None) : PyErr_NoMemory(), v, VIEWS);
}

PyObject *tfr_py_schedule_mix(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { WEIGHTS, LAGS, PICKS, VIEWS };
    Py_buffer v[VIEWS];
    if (!PyArg_ParseTuple(args, "y*w*w*", &v[WEIGHTS], &v[LAGS], &v[PICKS])) return NULL;
    size_t sources = count_of(&v[WEIGHTS]), rows = count_of(&v[PICKS]);
    if (!sources || count_of(&v[LAGS]) != sources) return finish(NULL, v, VIEWS);
    PyThreadState *state = tfr_unlock_for(sources * rows);
    tfr_schedule_mix(v[WEIGHTS].buf, v[LAGS].buf, sources, v[PICKS].buf, rows);
    tfr_relock(state);
    return finish(Py_NewRef(Py_None), v, VIEWS);
}
