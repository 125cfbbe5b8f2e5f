#!/usr/bin/env bash
# Turns Ninja's line for each file into one line that counts, and passes on whatever else it says.
ending=
while IFS= read -r line; do
  case $line in
    "ninja: no work to do." | "[0/"*) ;;
    \[[0-9]*/*) printf '\rCompiling the kernels %s' "${line%% *}" && ending=$'\n' ;;
    *) printf '%s%s\n' "$ending" "$line" && ending= ;;
  esac
done
printf %s "$ending"
