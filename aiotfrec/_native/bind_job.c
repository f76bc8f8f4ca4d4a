/* The type Job. Its steps run without the GIL. Between two of them, `advance` makes the bytes objects that the
 * next one fills, since only the holder of the GIL may allocate those. */
#include "binding.h"

#define INLINE_COPY_BYTES (256 * 1024) /* Fewer are copied at once: a further step would cost more. */

typedef enum { SKIM, WORK, COPY, FINISHED } step;
typedef enum { READY, RUNNING, RAN } progress;

typedef struct {
    PyObject_HEAD
    tfr_job job;
    step step;
    progress progress;
    tfr_outcome outcome;
    PyObject *arguments; /* They own the schema, the heap and the paths. */
    const tfr_compiled *compiled;
    tfr_table table;

    tfr_records records; /* in memory */
    tfr_batches batches;

    tfr_reader reader; /* or in files */
    tfr_file *files;

    PyObject *placed; /* a list with the hole of each skimmed record */
    PyObject *lists;  /* the bytes values, by slot */
    tfr_copies copies;
} Job;

static PyTypeObject *job_type;

PyObject *tfr_job_object(tfr_job *job) { return (PyObject *)((char *)job - offsetof(Job, job)); }

static void run_step(tfr_job *job) {
    Job *self = (Job *)tfr_job_object(job);
    if (self->step == SKIM) tfr_skim(&self->reader);
    else if (self->step == COPY) tfr_make_copies(&self->copies);
    else if (self->reader.ranges) self->outcome = tfr_read_all(&self->reader);
    else self->outcome = tfr_table_add(&self->table, self->batches, &job->cancelled);
}

static void *misused(void) { return PyErr_SetString(PyExc_RuntimeError, "the job is not at that step"), NULL; }

tfr_job *tfr_job_lent(PyObject *object) {
    Job *self = (Job *)object;
    if (!Py_IS_TYPE(object, job_type) || self->progress != READY || self->step == FINISHED) return misused();
    self->progress = RUNNING, Py_INCREF(object);
    return &self->job;
}

PyObject *tfr_job_returned(tfr_job *job) {
    ((Job *)tfr_job_object(job))->progress = RAN;
    return tfr_job_object(job);
}

static PyObject *run(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    tfr_job *job = tfr_job_lent(self);
    if (!job) return NULL;
    Py_BEGIN_ALLOW_THREADS
    run_step(job);
    Py_END_ALLOW_THREADS
    Py_DECREF(tfr_job_returned(job));
    Py_RETURN_NONE;
}

static bool make_places(Job *self) {
    tfr_skimmed *records = (void *)self->reader.skimmed.data;
    if (!(self->placed = PyList_New((Py_ssize_t)self->reader.skimmed_count))) return false;
    for (size_t i = 0; i < self->reader.skimmed_count; i++) {
        PyObject *hole = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)records[i].hole_size);
        if (!hole) return false;
        records[i].place = (uint8_t *)PyBytes_AsString(hole);
        PyList_SetItem(self->placed, (Py_ssize_t)i, hole);
    }
    return true;
}

static bool make_lists(Job *self) {
    const tfr_schema *schema = self->table.schema;
    if (!(self->lists = PyList_New((Py_ssize_t)schema->slot_count))) return false;
    for (size_t s = 0; s < schema->slot_count; s++) {
        const tfr_output *output = &self->table.outputs[s];
        PyObject *list = !tfr_is_object(&schema->slots[s])
                             ? Py_NewRef(Py_None)
                             : tfr_bytes_list((const void *)output->arrays[TFR_VALUES].data, output->values,
                                              self->compiled->fills[s], self->placed, &self->copies);
        if (!list) return self->table.failed_slot = s, false;
        PyList_SetItem(self->lists, (Py_ssize_t)s, list);
    }
    return true;
}

static PyObject *advance(Job *self, PyObject *Py_UNUSED(nothing)) {
    if (self->progress != RAN || self->job.cancelled) return misused();
    bool useless = self->outcome == TFR_NO_MEMORY || (self->outcome == TFR_UNUSUAL && self->batches.flags);
    bool good = self->step == SKIM ? make_places(self) : self->step == COPY || !self->compiled || useless || make_lists(self);
    if (!good) PyErr_Clear(), self->outcome = TFR_NO_MEMORY;
    if (good && self->copies.bytes < INLINE_COPY_BYTES) tfr_make_copies(&self->copies);
    self->step = !good ? FINISHED : self->step == SKIM ? WORK : self->copies.count ? COPY : FINISHED;
    self->progress = READY;
    if (self->step != FINISHED) Py_RETURN_TRUE;
    tfr_records_release(&self->records), tfr_block_free(&self->table.text);
    Py_CLEAR(self->placed);
    Py_RETURN_FALSE;
}

static PyObject *array_of(Job *self, size_t s, int array) {
    const tfr_slot *slot = &self->table.schema->slots[s];
    bool exists = array == TFR_VALUES ? slot->layout != TFR_KNOWN
                  : array == TFR_MISSING ? slot->nullable
                  : array == TFR_ROW_SPLITS ? tfr_is_deferred(slot) : slot->layout == TFR_STEPS;
    if (array == TFR_VALUES && tfr_is_object(slot)) return Py_NewRef(PyList_GetItem(self->lists, (Py_ssize_t)s));
    if (!exists) Py_RETURN_NONE;
    return tfr_block_object(&self->table.outputs[s].arrays[array], tfr_table_bytes(&self->table, s, array));
}

static PyObject *columns(Job *self, PyObject *Py_UNUSED(nothing)) {
    if (self->step != FINISHED || !self->lists || self->outcome == TFR_NO_MEMORY) return misused();
    PyObject *list = PyList_New((Py_ssize_t)self->table.schema->slot_count);
    for (size_t s = 0; list && s < self->table.schema->slot_count; s++) {
        PyObject *parts = PyTuple_New(TFR_ARRAYS), *part = parts;
        for (int array = 0; part && array < TFR_ARRAYS; array++)
            if ((part = array_of(self, s, array))) PyTuple_SetItem(parts, array, part);
        if (parts) PyList_SetItem(list, (Py_ssize_t)s, parts);
        if (!part) Py_CLEAR(list);
    }
    Py_CLEAR(self->lists);
    tfr_table_free(&self->table);
    return list;
}

static PyObject *outcome(Job *self, PyObject *Py_UNUSED(nothing)) {
    if (self->step != FINISHED) return misused();
    const uint8_t *flags = self->batches.flags;
    size_t flagged = 0, count = flags ? self->batches.count : 0;
    while (flagged < count && !flags[flagged]) flagged++;
    return Py_BuildValue("innny#", (int)self->outcome, (Py_ssize_t)(self->compiled ? self->table.rows : self->reader.rows),
                         (Py_ssize_t)self->table.used_bytes, (Py_ssize_t)self->table.failed_slot,
                         flags ? (const char *)flags : "", (Py_ssize_t)(flagged < count ? count : 0));
}

static PyObject *reading(Job *self, PyObject *Py_UNUSED(nothing)) {
    tfr_reader *reader = &self->reader;
    if (self->step != FINISHED || !reader->ranges) return misused();
    size_t count = reader->whole + (reader->whole < reader->range_count);
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t r = 0; list && r < count; r++) {
        const tfr_range *range = &reader->ranges[r];
        PyObject *item = Py_BuildValue("KKKK", (unsigned long long)range->begin, (unsigned long long)range->end,
                                       (unsigned long long)range->rows, (unsigned long long)range->origin);
        if (item) PyList_SetItem(list, (Py_ssize_t)r, item);
        else Py_CLEAR(list);
    }
    size_t rows = reader->refs.data ? reader->rows : 0;
    PyObject *data = self->compiled ? tfr_block_object(&reader->checksums, 4 * rows)
                                    : tfr_block_object(&reader->buffer, rows ? reader->kept_bytes : 0);
    return Py_BuildValue("NnNNd", list, (Py_ssize_t)reader->whole, tfr_block_object(&reader->refs, 8 * rows), data,
                         reader->read_seconds);
}

static void free_job(Job *self) {
    if (self->compiled) tfr_table_free(&self->table);
    tfr_reader_free(&self->reader), tfr_records_release(&self->records), tfr_block_free(&self->copies.list);
    PyMem_Free(self->batches.flags), PyMem_Free(self->reader.ranges), PyMem_Free(self->files);
    Py_XDECREF(self->placed), Py_XDECREF(self->lists), Py_XDECREF(self->arguments);
    tfr_free_object((PyObject *)self);
}

static Job *new_job(PyObject *arguments) {
    Job *self = (Job *)PyType_GenericAlloc(job_type, 0);
    if (self) self->job.run = run_step, self->step = WORK, self->arguments = Py_NewRef(arguments);
    return self;
}

/* `decoding` is (schema, limit_bytes, row_bytes, padded). */
static bool make_table(Job *self, PyObject *decoding, tfr_heap *heap, bool from_files) {
    PyObject *capsule;
    unsigned long long limit_bytes, row_bytes;
    const char *padded;
    Py_ssize_t count;
    if (!PyTuple_Check(decoding)) return PyErr_SetString(PyExc_TypeError, "expected a tuple"), false;
    if (!PyArg_ParseTuple(decoding, "OKKy#", &capsule, &limit_bytes, &row_bytes, &padded, &count) ||
        !(self->compiled = tfr_compiled_of(capsule)))
        return false;
    const tfr_schema *schema = &self->compiled->schema;
    self->table = (tfr_table){.schema = schema, .heap = heap, .limit_bytes = (size_t)limit_bytes,
                              .row_bytes = (uint32_t)row_bytes, .keeps_text = from_files};
    if (!tfr_table_init(&self->table)) return PyErr_NoMemory(), false;
    for (size_t s = 0; !from_files && s < (size_t)count && s < schema->slot_count; s++)
        self->table.outputs[s].padded = padded[s] && schema->slots[s].kind != TFR_BYTES;
    return true;
}

PyObject *tfr_py_decode_job(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *heap_object, *decoding, *source;
    Py_ssize_t first, size;
    int flag_all;
    tfr_heap *heap;
    if (!PyArg_ParseTuple(args, "OOOnnp", &heap_object, &decoding, &source, &first, &size, &flag_all) ||
        !tfr_heap_of(heap_object, &heap))
        return NULL;
    if (first < 1 || size < 1) return PyErr_Format(PyExc_ValueError, "a batch needs a row");
    PyObject *kept = PyTuple_Pack(2, heap_object, decoding); /* not the records, which are let go of sooner */
    Job *self = kept ? new_job(kept) : NULL;
    Py_XDECREF(kept);
    if (!self) return NULL;
    if (make_table(self, decoding, heap, false) && tfr_records_acquire(&self->records, source)) {
        size_t count = self->records.count;
        self->batches = (tfr_batches){self->records.spans, count, (size_t)first, (size_t)size, self->records.framed,
                                      flag_all ? PyMem_Calloc(count + 1, 1) : NULL};
        if (!flag_all || self->batches.flags || PyErr_NoMemory()) return (PyObject *)self;
    }
    return Py_DECREF((PyObject *)self), NULL;
}

static bool parse_ranges(Job *self, PyObject *files, PyObject *ranges) {
    size_t file_count = (size_t)PyTuple_Size(files), count = (size_t)PyTuple_Size(ranges);
    unsigned long long total = 0;
    self->files = PyMem_Calloc(file_count + 1, sizeof *self->files);
    self->reader.ranges = PyMem_Calloc(count + 1, sizeof *self->reader.ranges), self->reader.range_count = count;
    if (!self->files || !self->reader.ranges) return PyErr_NoMemory(), false;
    for (size_t i = 0; i < file_count; i++) {
        unsigned long long size, modified, inode, changed, stretch_bytes;
        const char *path;
        if (!PyArg_ParseTuple(PyTuple_GetItem(files, (Py_ssize_t)i), "yKKKKK", &path, &size, &modified, &inode, &changed, &stretch_bytes))
            return false;
        self->files[i] = (tfr_file){path, size, modified, inode, changed, stretch_bytes};
    }
    for (size_t r = 0; r < count; r++) {
        unsigned long long file, start, stop, records;
        int guess;
        if (!PyArg_ParseTuple(PyTuple_GetItem(ranges, (Py_ssize_t)r), "KKKpK", &file, &start, &stop, &guess, &records))
            return false;
        if (file >= file_count || stop > self->files[file].size || (stop > start && (total += stop - start) >> 31))
            return PyErr_SetString(PyExc_ValueError, "a range is outside its file, or too long"), false;
        self->reader.ranges[r] = (tfr_range){.file = &self->files[file], .start = start, .stop = stop, .guess = guess, .count = records};
    }
    return true;
}

PyObject *tfr_py_read_job(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *heap_object, *decoding, *files, *ranges;
    unsigned long long max_record_bytes;
    int skim;
    tfr_heap *heap;
    if (!PyArg_ParseTuple(args, "OOO!O!Kp", &heap_object, &decoding, &PyTuple_Type, &files, &PyTuple_Type, &ranges,
                          &max_record_bytes, &skim) ||
        !tfr_heap_of(heap_object, &heap))
        return NULL;
    Job *self = new_job(args);
    if (!self) return NULL;
    bool decodes = decoding != Py_None;
    self->reader = (tfr_reader){.job = &self->job, .heap = heap, .table = decodes ? &self->table : NULL,
                                .max_record_bytes = max_record_bytes < 1 << 30 ? max_record_bytes : 1 << 30};
    self->step = decodes && skim ? SKIM : WORK;
    if (parse_ranges(self, files, ranges) && (!decodes || make_table(self, decoding, heap, true))) return (PyObject *)self;
    return Py_DECREF((PyObject *)self), NULL;
}

int tfr_add_job_type(PyObject *module) {
    static PyMethodDef methods[] = {
        {"run", run, METH_NOARGS, NULL},
        {"advance", (PyCFunction)advance, METH_NOARGS, NULL},
        {"outcome", (PyCFunction)outcome, METH_NOARGS, NULL},
        {"columns", (PyCFunction)columns, METH_NOARGS, NULL},
        {"reading", (PyCFunction)reading, METH_NOARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    static PyType_Slot slots[] = {{Py_tp_dealloc, free_job}, {Py_tp_methods, methods}, {0, NULL}};
    static PyType_Spec spec = {"aiotfrec._native.kernels.Job", sizeof(Job), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    return tfr_add_type(module, &spec, &job_type);
}
