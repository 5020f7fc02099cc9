/* The demo's part for pictures: it prints the objects in photos and in files of raw frames, as `vxc run` does. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "picture_files.h"
#include "show_objects.h"
#include "vx_model.h"

static const char* const CAMERAS[] = {"rgb", "bgr", "gray", "nv12", "yuyv"};
enum { UNKNOWN = -1, BAD_USAGE = 2 };

typedef struct {
  int is_json, are_raw, camera;
  vx_model_thresholds thresholds;
  vx_model_frame frame; /* Its size, stride and region, as the flags give them. */
} settings;

static int camera_named(const char* name) {
  for (int i = 0; name && i <= VX_MODEL_YUYV; ++i) {
    if (strcasecmp(name, CAMERAS[i]) == 0) return i;
  }
  return UNKNOWN;
}

static const char* suffix_of(const char* path) { return strrchr(path, '.') ? strrchr(path, '.') + 1 : ""; }

int names_frames(const char* path) { return camera_named(suffix_of(path)) != UNKNOWN; }

static void print_text(const char* text, int is_json) {
  for (const unsigned char* at = (const unsigned char*)text; *at; ++at) {
    if (*at < ' ' || *at == 127 || (is_json && (*at == '"' || *at == '\\'))) {
      printf("\\u%04x", *at);
    } else {
      putchar(*at);
    }
  }
}

/* COCO's run lengths: down the columns, from a run that is outside the mask. */
static void print_mask(const vx_model_mask* mask, const vx_model_frame* frame) {
  long run = 0;
  int is_inside = 0;
  printf(", \"mask\": {\"size\": [%d, %d], \"counts\": [", frame->height, frame->width);
  for (int x = -mask->left; x < frame->width - mask->left; ++x) {
    for (int y = -mask->top; y < frame->height - mask->top; ++y, ++run) {
      const int is_set = x >= 0 && x < mask->width && y >= 0 && y < mask->height && mask->pixels[y * mask->width + x];
      if (is_set == is_inside) continue;
      printf("%ld, ", run);
      run = 0;
      is_inside = is_set;
    }
  }
  printf("%ld]}", run);
}

static void print_json(const vx_model_object* object, const vx_model_frame* frame) {
  const float* box = object->box;
  printf("{\"score\": %.6g, \"class\": %d, \"label\": \"", object->score, object->class_id);
  print_text(object->label, 1);
  putchar('"');
  if (object->has_box) printf(", \"box\": [%.2f, %.2f, %.2f, %.2f]", box[0], box[1], box[2], box[3]);
  for (int i = 0; i < object->point_count; ++i) {
    const vx_model_point point = object->points[i];
    printf("%s[%.2f, %.2f, %.6g]", i ? ", " : ", \"keypoints\": [", point.x, point.y, point.score);
  }
  if (object->point_count) putchar(']');
  if (object->mask.pixels) print_mask(&object->mask, frame);
  putchar('}');
}

static void print_words(const vx_model_object* object) {
  const float* box = object->box;
  print_text(object->label, 0);
  printf(" %.2f", object->score);
  if (object->has_box) printf(" at (%.0f, %.0f, %.0f, %.0f)", box[0], box[1], box[2], box[3]);
}

static int fail(const char* path, const char* cause, int status) {
  fprintf(stderr, "error: '%s': %s\n", path, cause);
  return status;
}

/* `number` is that of a frame in a file of several, or else negative. */
static int show(vx_model* model, const settings* given, const char* path, long number, const vx_model_frame* frame) {
  static vx_model_object objects[VX_MODEL_MOST_OBJECTS];
  const int count = vx_model_find(model, frame, &given->thresholds, objects, VX_MODEL_MOST_OBJECTS);
  if (count < 0) return fail(path, vx_model_error(), count == -VX_MODEL_BAD_INPUT ? 1 : BAD_USAGE);
  if (given->is_json) printf("{\"photo\": \"");
  print_text(path, given->is_json);
  if (given->is_json) putchar('"');
  if (number >= 0) printf(given->is_json ? ", \"frame\": %ld" : ", frame %ld", number);
  printf(given->is_json ? ", \"objects\": [" : count ? ": " : ": nothing");
  for (int i = 0; i < count; ++i) {
    if (i) printf(given->is_json ? ", " : "; ");
    given->is_json ? print_json(&objects[i], frame) : print_words(&objects[i]);
  }
  puts(given->is_json ? "]}" : "");
  vx_model_free_objects(objects, count);
  return 0;
}

static int show_photo(vx_model* model, const settings* given, const char* path) {
  vx_model_frame frame;
  const char* failure = read_photo(path, &frame);
  if (failure) return fail(path, failure, BAD_USAGE);
  memcpy(frame.region, given->frame.region, sizeof frame.region);
  const int status = show(model, given, path, -1, &frame);
  free((void*)frame.data);
  return status;
}

static int show_frames(vx_model* model, const settings* given, const char* path) {
  const int camera = given->camera != UNKNOWN ? given->camera
                     : names_frames(path)     ? camera_named(suffix_of(path))
                                              : CAMERA;
  vx_model_frame frame = given->frame;
  struct stat file_status;
  if (camera == UNKNOWN || frame.width < 1 || frame.height < 1) {
    return fail(path, "it does not say what frames it holds. Give --camera and --camera-size.", BAD_USAGE);
  }
  const size_t row = frame.stride ? frame.stride
                                  : (size_t)frame.width * (camera <= VX_MODEL_BGR    ? 3
                                                           : camera == VX_MODEL_YUYV ? 2
                                                                                     : 1);
  const unsigned long long bytes = row * (camera == VX_MODEL_NV12 ? frame.height * 3ull / 2 : frame.height * 1ull);
  if (stat(path, &file_status)) return fail(path, "it cannot be read. Check the path.", BAD_USAGE);
  if (!file_status.st_size || (unsigned long long)file_status.st_size % bytes) {
    return fail(path, "it holds no whole number of frames. Check --camera, --camera-size and --stride.", BAD_USAGE);
  }
  const long count = (long)((unsigned long long)file_status.st_size / bytes);
  FILE* file = fopen(path, "rb");
  void* data = malloc((size_t)bytes);
  int status = 0;
  frame.pixels = (vx_model_pixels)camera;
  frame.data = data;
  for (long at = 0; at < count && !status; ++at) {
    const int is_read = file && data && fread(data, (size_t)bytes, 1, file);
    status =
        is_read ? show(model, given, path, count > 1 ? at : -1, &frame) : fail(path, "it cannot be read.", BAD_USAGE);
  }
  if (file) fclose(file);
  free(data);
  return status;
}

/* Whether the flag is known, and its whole value is right. */
static int take(settings* given, const char* flag, const char* value) {
  vx_model_frame* frame = &given->frame;
  float* box = frame->region;
  char more;
  if (!strcmp(flag, "--min-score")) return sscanf(value, "%lf%c", &given->thresholds.min_score, &more) == 1;
  if (!strcmp(flag, "--max-overlap")) return sscanf(value, "%lf%c", &given->thresholds.max_overlap, &more) == 1;
  if (!strcmp(flag, "--region"))
    return sscanf(value, "%f,%f,%f,%f%c", box, box + 1, box + 2, box + 3, &more) == 4 && box[0] < box[2];
  given->are_raw = 1;
  if (!strcmp(flag, "--camera")) return (given->camera = camera_named(value)) != UNKNOWN;
  if (!strcmp(flag, "--camera-size"))
    return sscanf(value, "%6d%*1[xX]%6d%c", &frame->width, &frame->height, &more) == 2;
  return !strcmp(flag, "--stride") && value[0] != '-' && sscanf(value, "%8zu%c", &frame->stride, &more) == 1 &&
         frame->stride;
}

int show_objects(int argc, char** argv) {
  settings given = {
      .camera = UNKNOWN, .thresholds = {0.25, 0}, .frame = {.width = CAMERA_WIDTH, .height = CAMERA_HEIGHT}};
  int count = 0, status = 0;
  for (int i = 1; i < argc && !status; ++i) {
    if (strncmp(argv[i], "--", 2)) {
      argv[++count] = argv[i];
    } else if (!strcmp(argv[i], "--json")) {
      given.is_json = 1;
    } else if (i + 1 < argc && take(&given, argv[i], argv[i + 1])) {
      ++i;
    } else {
      status = fail(argv[i], "this flag is unknown, or its value is wrong.", BAD_USAGE);
    }
  }
  if (status || !count) {
    fprintf(stderr, "usage: %s " PICTURE_USAGE "\n", argv[0]);
    return BAD_USAGE;
  }
  vx_model* model = vx_model_create();
  if (!model) status = fail(argv[0], vx_model_error(), BAD_USAGE);
  for (int i = 1; i <= count && !status; ++i) {
    const int is_raw = given.are_raw || names_frames(argv[i]) || !strcasecmp(suffix_of(argv[i]), "yuv") ||
                       !strcasecmp(suffix_of(argv[i]), "raw");
    status = (is_raw ? show_frames : show_photo)(model, &given, argv[i]);
  }
  vx_model_destroy(model);
  return status;
}
