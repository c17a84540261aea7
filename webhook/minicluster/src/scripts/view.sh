#!/bin/sh
# The view's init container: copies Flux from its image to the pod's volume, in the layout that users' scripts know.

# shellcheck source=SCRIPTDIR/prelude.sh
. /minicluster/files/prelude.sh

# /opt/view is Spack's link to the one directory in /opt/views/._view.
for source in /opt/views/._view/* /opt/view; do [ ! -d "$source" ] || break; done
if [ ! -d "$source" ] || [ ! -d /opt/software ]; then
  echo "minicluster: flux.container.image is no view image: it needs /opt/view and /opt/software" >&2
  exit 1
fi
set -e
cd "$flux_mount"
mkdir -p view software
cp -R "$source/." view
cp -R /opt/software/. software

# Older manifests look for these in the view.
mkdir -p view/etc/flux/system
for path in run curve etc/flux/system/R; do
  [ -e view/$path ] || ln -s "$flux_mount/config/$path" view/$path
done

for packages in "$flux_mount"/view/lib/python3*/site-packages; do :; done
cat >flux-path.sh <<END
export viewbase="$flux_mount" viewroot="$flux_mount/view" fluxsocket="local://$flux_socket"
export PATH="\$PATH:\$viewroot/bin"
export PYTHONPATH="\${PYTHONPATH:+\$PYTHONPATH:}${flux_python_path:-$packages}"
END
[ "$flux_simple" ] || echo "export FLUX_RC_EXTRA=\"$flux_mount/view/etc/flux/rc1.d\"" >>flux-path.sh
cat flux-path.sh - $files/view-environment >flux-view.sh <<'END'
export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$viewroot/lib"
END
cat >flux-connect.sh <<END
#!/bin/sh
. "$flux_mount/flux-view.sh"
exec flux proxy "\$fluxsocket" "\$(command -v bash || echo sh)"
END
chmod a+x flux-connect.sh
