#include "picture_files.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LARGEST_SIDE = 16384 };

static const char* make_room(vx_model_frame* frame, long width, long height, int channels) {
  if (width < 1 || height < 1 || width > LARGEST_SIDE || height > LARGEST_SIDE)
    return "its sides are not from 1 to 16,384";
  frame->data = malloc((size_t)(width * height * channels));
  frame->pixels = channels == 1 ? VX_MODEL_GRAY : VX_MODEL_RGB;
  frame->width = (int)width;
  frame->height = (int)height;
  return frame->data ? NULL : "there is not enough memory";
}

/* It also reads the one character that ends the number. */
static long header_number(FILE* file) {
  long number = 0;
  int next = fgetc(file);
  for (int is_comment = 0; next != EOF && (is_comment || next == '#' || isspace(next)); next = fgetc(file)) {
    is_comment = next == '#' || (is_comment && next != '\n' && next != '\r');
  }
  for (; isdigit(next) && number < 1000000; next = fgetc(file)) number = 10 * number + next - '0';
  return isspace(next) ? number : 0;
}

static const char* read_ppm(FILE* file, int channels, vx_model_frame* frame) {
  const long width = header_number(file), height = header_number(file);
  if (header_number(file) != 255) return "its header is damaged, or its white is not 255. Save it with 8 bits";
  const char* failure = make_room(frame, width, height, channels);
  return failure                                                                   ? failure
         : fread((void*)frame->data, (size_t)(width * height * channels), 1, file) ? NULL
                                                                                   : "it is truncated";
}

#ifdef HAS_JPEG
#include <jpeglib.h>
#include <setjmp.h>
#include <jerror.h> /* It needs jpeglib.h first. */

static jmp_buf escape;
static char jpeg_failure[JMSG_LENGTH_MAX];

static void give_up(j_common_ptr reader) {
  reader->err->format_message(reader, jpeg_failure);
  longjmp(escape, 1);
}

/* libjpeg would fill a truncated photo with grey. */
static void warn(j_common_ptr reader, int level) {
  if (level < 0 && reader->err->msg_code == JWRN_JPEG_EOF) give_up(reader);
}

static size_t exif_number(const unsigned char* tiff, size_t at, int bytes) {
  size_t number = 0;
  for (int i = 0; i < bytes; ++i) number = number << 8 | tiff[at + (size_t)(tiff[0] == 'M' ? i : bytes - 1 - i)];
  return number;
}

/* EXIF's, from 1 for upright to 8. */
static int orientation_of(jpeg_saved_marker_ptr marker) {
  enum { HEADER = 6, ENTRY = 12, ORIENTATION = 0x112 };
  for (; marker; marker = marker->next) {
    if (marker->data_length < HEADER + 8 + 2 || memcmp(marker->data, "Exif\0", HEADER)) continue;
    const unsigned char* tiff = marker->data + HEADER;
    const size_t size = marker->data_length - HEADER, first = exif_number(tiff, 4, 4);
    for (size_t i = 0; first < size - 2 && i < exif_number(tiff, first, 2); ++i) {
      const size_t at = first + 2 + i * ENTRY;
      if (at + ENTRY > size || exif_number(tiff, at, 2) != ORIENTATION) continue;
      const size_t value = exif_number(tiff, at + 8, exif_number(tiff, at + 2, 2) == 3 ? 2 : 4);
      return value >= 1 && value <= 8 ? (int)value : 1;
    }
  }
  return 1;
}

static const char* decode(struct jpeg_decompress_struct* reader, vx_model_frame* frame) {
  jpeg_save_markers(reader, JPEG_APP0 + 1, 0xFFFF);
  jpeg_read_header(reader, TRUE);
  const int turn = orientation_of(reader->marker_list), is_turned = turn > 4;
  const int mirrors_x = turn == 2 || turn == 3 || turn == 7 || turn == 8,
            mirrors_y = turn == 3 || turn == 4 || turn == 6 || turn == 7;
  const size_t width = reader->image_width, height = reader->image_height;
  const char* failure = make_room(frame, (long)(is_turned ? height : width), (long)(is_turned ? width : height), 3);
  if (failure) return failure;
  reader->out_color_space = JCS_RGB;
  jpeg_start_decompress(reader);
  JSAMPARRAY row = reader->mem->alloc_sarray((j_common_ptr)reader, JPOOL_IMAGE, (JDIMENSION)(3 * width), 1);
  for (size_t y = 0; y < height; ++y) {
    jpeg_read_scanlines(reader, row, 1);
    for (size_t x = 0; x < width; ++x) {
      const size_t across = mirrors_x ? width - 1 - x : x, down = mirrors_y ? height - 1 - y : y;
      memcpy((char*)frame->data + 3 * (is_turned ? across * height + down : down * width + across), row[0] + 3 * x, 3);
    }
  }
  return NULL;
}

static const char* read_jpeg(FILE* file, vx_model_frame* frame) {
  static struct jpeg_decompress_struct reader; /* It has to outlast a jump. */
  static struct jpeg_error_mgr errors;
  reader.err = jpeg_std_error(&errors);
  errors.error_exit = give_up;
  errors.emit_message = warn;
  if (setjmp(escape)) {
    jpeg_destroy_decompress(&reader);
    return jpeg_failure;
  }
  jpeg_create_decompress(&reader);
  rewind(file);
  jpeg_stdio_src(&reader, file);
  const char* failure = decode(&reader, frame);
  jpeg_destroy_decompress(&reader);
  return failure;
}
#else
#define read_jpeg(file, frame) "this program was built without libjpeg. Install that, or convert the photo to PPM"
#endif

const char* read_photo(const char* path, vx_model_frame* frame) {
  FILE* file = fopen(path, "rb");
  if (!file) return strerror(errno);
  const int first = fgetc(file), second = fgetc(file);
  const char* failure = "it is no binary PPM or PGM, and no JPEG. Convert it, or for raw frames give --camera";
  *frame = (vx_model_frame){.is_photo = 1};
  if (first == 'P' && (second == '5' || second == '6')) failure = read_ppm(file, second == '5' ? 1 : 3, frame);
  if (first == 0xFF && second == 0xD8) failure = read_jpeg(file, frame);
  fclose(file);
  if (failure) free((void*)frame->data);
  return failure;
}
