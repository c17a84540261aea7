# shellcheck shell=sh
# Reading gres.conf, which tells the device file behind each of Slurm's indexes.

# print_gres_conf [SLURM.CONF]: the first that can be read. Slurm keeps it beside slurm.conf.
print_gres_conf() {
  for beside in "${SLURM_CONF:-}" "${1:-}" /run/slurm/conf/ /etc/slurm/; do
    conf_dir=${beside%/*}
    if [ -n "$beside" ] && [ -r "$conf_dir/gres.conf" ]; then
      print_with_includes "$conf_dir/gres.conf" ''
      return
    fi
  done
}

# print_with_includes FILE DEPTH: the depth is in dots, and ends a file that includes itself.
print_with_includes() {
  # shellcheck disable=SC2162 # A backslash continues a line.
  while read first rest || [ -n "$first" ]; do
    case $first in
    '' | '#'*) ;;
    [Ii][Nn][Cc][Ll][Uu][Dd][Ee])
      rest=${rest%%[[:space:]]*}
      case $rest in /*) ;; *) rest=$conf_dir/$rest ;; esac
      [ "$2" = .... ] || [ ! -r "$rest" ] || print_with_includes "$rest" "$2."
      ;;
    *) printf '%s %s\n' "$first" "$rest" ;;
    esac
  done <"$1"
}
