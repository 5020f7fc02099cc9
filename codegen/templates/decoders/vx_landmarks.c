/* The key points of the one person, face or hand that fills a picture. */
#include "vx_decode.h"

static const double SEEN = 0.2;

static double score_of(const vx_scene* scene, const vx_landmarks* how) {
  double sum = 0;
  int seen = 0;
  if (how->presence.columns) {
    const double value = vx_real(scene, &how->presence, 0, 0);
    return how->has_logit ? vx_sigmoid(value) : value;
  }
  for (int row = 0; row < how->values.rows; ++row) {
    for (int column = how->points.score; column < how->values.columns; column += how->points.depth) {
      const double value = vx_real(scene, &how->values, row, column);
      const double score = how->points.has_logits ? vx_sigmoid(value) : value;
      sum += score >= SEEN ? score : 0;
      seen += score >= SEEN;
    }
  }
  return seen ? sum / seen : 0;
}

int vx_decode_landmarks(vx_scene* scene, const void* decoder) {
  const vx_landmarks* how = decoder;
  const double score = score_of(scene, how), anchor[4] = {0, 0, how->step[0], how->step[1]};
  if (!(score >= scene->thresholds.min_score)) return 0;
  vx_model_object* object = vx_add_object(scene, score, 0);
  if (!object || vx_set_points(scene, object, &how->points, &how->values, anchor)) return 1;
  const vx_model_point* end = object->points + object->point_count;
  double box[4] = {INFINITY, INFINITY, -INFINITY, -INFINITY};
  int sees_any = 0;
  for (const vx_model_point* point = object->points; point < end; ++point) sees_any |= point->score >= SEEN;
  for (const vx_model_point* point = object->points; point < end; ++point) {
    if (sees_any && point->score < SEEN) continue;
    box[0] = fmin(box[0], point->x);
    box[1] = fmin(box[1], point->y);
    box[2] = fmax(box[2], point->x);
    box[3] = fmax(box[3], point->y);
  }
  vx_set_box(object, box);
  return 0;
}
