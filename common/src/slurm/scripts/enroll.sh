# shellcheck shell=sh
# enroll KEY: adds a cert-authority line for the key, with the options of the key's own line.

enroll() (
  file=$(readlink -f "$HOME/.ssh/authorized_keys")
  if [ ! -w "$file" ]; then
    echo "$HOME/.ssh/authorized_keys is missing or read-only"
    exit 1
  fi
  own=$(grep -F -e " $1" "$file" | grep -v '^[[:space:]]*#' | tr -d '\r' | sed 's/^[[:space:]]*//')
  case $own in
  *cert-authority*) exit 0 ;;
  '') echo "the key is not in $file" && exit 1 ;;
  esac
  # Two replicas that race both write the same whole file, so the line is there once.
  copy=$(umask 077 && mktemp "$file.XXXXXXXX") || exit
  {
    awk -v key=" $1" '!(index($0, key) && /^cert-authority,restrict/)' "$file"
    printf '%s\n' "$own" | sed -E 's/^(ssh-|ecdsa-)/cert-authority,restrict \1/; t
      s/^(.*[^[:space:]])[[:space:]]+((ssh-|ecdsa-)[^ ]+ AAAA)/cert-authority,restrict,\1 \2/'
  } >"$copy" && mv "$copy" "$file" && exit
  rm -f "$copy"
  exit 1
)
