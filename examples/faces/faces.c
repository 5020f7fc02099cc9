/* Finds the faces in a PPM photo with one model, and each face's landmarks with another. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "detector_model.h"
#include "mesh_model.h"
#include "picture_files.h"

enum { MOST_FACES = 16, NOSE = 1, RIGHT_EYE = 33, LEFT_EYE = 263 };

/* The mesh was trained on squares with a margin of a quarter on each side of the face. */
static void look_at(vx_model_frame* frame, const float box[4]) {
  const float reach = 0.75f * fmaxf(box[2] - box[0], box[3] - box[1]);
  for (int axis = 0; axis < 2; ++axis) {
    const float centre = (box[axis] + box[axis + 2]) / 2;
    frame->region[axis] = centre - reach;
    frame->region[axis + 2] = centre + reach;
  }
}

static void show(const vx_model_object* face, const vx_model_object* mesh) {
  const vx_model_point *right = &mesh->points[RIGHT_EYE], *left = &mesh->points[LEFT_EYE], *nose = &mesh->points[NOSE];
  printf("face %.2f at (%.0f, %.0f, %.0f, %.0f): ", face->score, face->box[0], face->box[1], face->box[2],
         face->box[3]);
  printf("%d points, eyes from (%.0f, %.0f) to (%.0f, %.0f), nose at (%.0f, %.0f)\n", mesh->point_count, right->x,
         right->y, left->x, left->y, nose->x, nose->y);
}

/* Returns NULL, or else the cause of a failure. */
static const char* show_faces(detector_model* detector, mesh_model* mesh, vx_model_frame frame) {
  /* The detector's file has so few steps that 0.5 is its score for anything doubtful. */
  const vx_model_thresholds sure = {.min_score = 0.6};
  vx_model_object faces[MOST_FACES], landmarks;
  const int count = detector_model_find(detector, &frame, &sure, faces, MOST_FACES);
  int found = 0;
  for (int i = 0; i < count && found >= 0; ++i) {
    look_at(&frame, faces[i].box);
    found = mesh_model_find(mesh, &frame, NULL, &landmarks, 1);
    if (found > 0) show(&faces[i], &landmarks);
    mesh_model_free_objects(&landmarks, found);
  }
  detector_model_free_objects(faces, count);
  return count < 0 ? detector_model_error() : found < 0 ? mesh_model_error() : NULL;
}

int main(int argc, char** argv) {
  vx_model_frame photo;
  const char* failure = argc == 2 ? read_photo(argv[1], &photo) : "give one PPM photo";
  if (!failure) {
    detector_model* detector = detector_model_create();
    mesh_model* mesh = detector ? mesh_model_create() : NULL;
    failure = mesh ? show_faces(detector, mesh, photo) : detector ? mesh_model_error() : detector_model_error();
    mesh_model_destroy(mesh);
    detector_model_destroy(detector);
    free((void*)photo.data);
  }
  if (failure) fprintf(stderr, "error: %s\n", failure);
  return failure != NULL;
}
