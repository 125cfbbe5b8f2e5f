// A *team* is TEAM neighbouring items that share one reduction. With a TEAM of 1 there is no local
// memory and any work-group will do; otherwise a work-group has GROUP items, and all of them have
// to call each function here.

#if TEAM > 1
#define TEAM_KERNEL GROUP_OF(GROUP)
#define TEAM_ROOM(name) SHARED float name[2 * GROUP + GROUP / 4]
#define TEAM_PARTS (TEAM / 8)
#else
#define TEAM_KERNEL
#define TEAM_ROOM(name) __local float* name = 0
#endif

static inline index_t team_number(void) { return (index_t)(get_global_id(0) / TEAM); }
static inline int team_member(void) { return get_global_id(0) % TEAM; }

static inline float merge_two(float a, float b, bool takes_largest) {
  return takes_largest ? fmax(a, b) : a + b;
}

// Gives every member the team's sum of `pair[0]`, or else its largest, and the sum of `pair[1]`.
static inline void team_merge(float* pair, bool takes_largest, __local float* room) {
#if TEAM > 1
  const int item = get_local_id(0), member = item % TEAM;
  __local float* parts = room + 2 * GROUP + item / TEAM * 2 * TEAM_PARTS;
  room[item] = pair[0], room[GROUP + item] = pair[1];
  barrier(CLK_LOCAL_MEM_FENCE);
  if (member < 2 * TEAM_PARTS) {
    const int which = member / TEAM_PARTS;
    __local const float* from = room + which * GROUP + item - member + member % TEAM_PARTS;
    float part = from[0];
    EACH (i, 7) part = merge_two(part, from[(i + 1) * TEAM_PARTS], takes_largest && !which);
    parts[member] = part;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  pair[0] = parts[0], pair[1] = parts[TEAM_PARTS];
  EACH (i, TEAM_PARTS - 1) {
    pair[0] = merge_two(pair[0], parts[i + 1], takes_largest);
    pair[1] += parts[TEAM_PARTS + i + 1];
  }
#endif
}

// A sum that carries what its last rounding lost, for a member that has many terms.
typedef struct {
  float total, lost;
} LongSum;

static inline void add_term(LongSum* sum, float term) {
  const float step = term - sum->lost, next = sum->total + step;
  sum->lost = isfinite(next) ? next - sum->total - step : 0, sum->total = next;
}
