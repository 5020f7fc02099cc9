// Hands a TFLite file to Teflon, which partitions and compiles it. Usage: teflon_load DELEGATE FILE
#include <dlfcn.h>
#include <stddef.h>
#include <stdio.h>

// TensorFlow Lite's C API, so that no header is needed.
void* TfLiteModelCreateFromFile(const char* path);
void* TfLiteInterpreterOptionsCreate(void);
void TfLiteInterpreterOptionsAddDelegate(void* options, void* delegate);
void* TfLiteInterpreterCreate(const void* model, const void* options);
int TfLiteInterpreterAllocateTensors(void* interpreter);

typedef void* (*create_delegate)(char** keys, char** values, size_t count, void (*report)(const char*));

int main(int count, char** arguments) {
  void* library = count == 3 ? dlopen(arguments[1], RTLD_NOW) : NULL;
  if (!library) return fprintf(stderr, "Cannot load the delegate: %s\n", dlerror()), 2;
  create_delegate create = (create_delegate)dlsym(library, "tflite_plugin_create_delegate");
  void *model = TfLiteModelCreateFromFile(arguments[2]), *options = TfLiteInterpreterOptionsCreate();
  TfLiteInterpreterOptionsAddDelegate(options, create(NULL, NULL, 0, NULL));
  void* interpreter = model ? TfLiteInterpreterCreate(model, options) : NULL;
  return !interpreter || TfLiteInterpreterAllocateTensors(interpreter);
}
