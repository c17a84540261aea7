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

# As Slurm reads a file: the comment goes first, then a last backslash joins the next line, and blanks may surround "=".
print_whole_lines() {
  # shellcheck disable=SC2016 # It is sed's address of the last line.
  sed -e :line -e 's/#.*//' -e 's/[[:space:]]*$//' -e '/\\$/{' -e 's///' -e '$bline' -e N -e bline -e '}' \
    -e 's/\n//g' -e 's/[[:space:]]*=[[:space:]]*/=/g' "$1"
}

# print_with_includes FILE DEPTH: the depth is in dots, and ends a file that includes itself. An Include that cannot be
# followed stays.
print_with_includes() {
  print_whole_lines "$1" | while read -r first rest || [ -n "$first" ]; do
    case $first in
    '') continue ;;
    [Ii][Nn][Cc][Ll][Uu][Dd][Ee])
      case $rest in /*) ;; *) rest=$conf_dir/$rest ;; esac
      [ "$2" != .... ] && [ -r "$rest" ] && print_with_includes "$rest" "$2." && continue
      first=Include
      ;;
    esac
    printf '%s %s\n' "$first" "$rest"
  done
}
