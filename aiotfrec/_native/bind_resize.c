/* The binding of the image kernel. */
#include "binding.h"
#include "resize.h"

static PyObject *refuse(void) {
    PyErr_SetString(PyExc_ValueError, "the sizes do not match the buffers");
    return NULL;
}

static bool is_axis(Py_ssize_t from, Py_ssize_t to, float start, float end) {
    return from > 0 && to > 0 && from < 1 << 24 && to < 1 << 24 && start >= 0 && end > start && end <= (float)from;
}

/* The start of ArrowArray, from Arrow's C data interface. Through it Pillow lends its pixels. */
typedef struct arrow_array {
    int64_t length, null_count, offset, n_buffers, n_children;
    const uint8_t **buffers;
    struct arrow_array **children;
} arrow_array;

/* Find the bytes of an array of uint8 (or of fixed lists of them), or of a bytes object. */
static bool pixels_of(PyObject *source, tfr_span *pixels) {
    if (PyBytes_Check(source)) {
        *pixels = (tfr_span){(const uint8_t *)PyBytes_AsString(source), (size_t)PyBytes_Size(source)};
        return true;
    }
    const arrow_array *array = PyCapsule_GetPointer(source, "arrow_array");
    if (!array) return false;
    if (array->n_children == 1 && array->offset == 0) array = array->children[0];
    if (array->n_buffers != 2 || array->offset != 0) return refuse(), false;
    *pixels = (tfr_span){array->buffers[1], (size_t)array->length};
    return true;
}

PyObject *tfr_py_resize(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *source;
    Py_buffer out;
    Py_ssize_t width, height, new_width, new_height;
    float left, top, right, bottom;
    int cubic;
    tfr_span in;
    if (!PyArg_ParseTuple(args, "Ow*(nn)(nn)(ffff)p", &source, &out, &width, &height, &new_width, &new_height, &left,
                          &top, &right, &bottom, &cubic))
        return NULL;
    PyObject *result = NULL;
    if (!is_axis(width, new_width, left, right) || !is_axis(height, new_height, top, bottom)) {
        refuse();
    } else if (pixels_of(source, &in)) {
        tfr_axis x = {(size_t)width, (size_t)new_width, left, right, false};
        tfr_axis y = {(size_t)height, (size_t)new_height, top, bottom, false};
        size_t step = in.size / (x.from * y.from), channels = (size_t)out.len / (x.to * y.to);
        bool fits = channels >= 1 && channels <= step && step <= 4;
        PyThreadState *state = tfr_unlock_for(8 * (in.size + (size_t)out.len));
        bool done = fits && tfr_resize(in.data, x.from * step, step, out.buf, &(tfr_form){.channels = channels, .cubic = cubic}, x, y);
        tfr_relock(state);
        result = done ? Py_NewRef(Py_None) : fits ? PyErr_NoMemory() : refuse();
    }
    PyBuffer_Release(&out);
    return result;
}
