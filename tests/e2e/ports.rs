//! Floods of our ports, which any pod can reach. They come from `head`, and so from the API server's own address.

use serde_json::{Value, json};
use slurm_injector_tests::*;

/// Well inside the chart's 512Mi.
const MOST_KIB: u64 = 320 << 10;
const POST: &str = r"POST /wh/mutating/injectsidecar HTTP/1.1\r\nConnection: close\r\n";

fn our_pods() -> Vec<Value> {
    items(&format!("/api/v1/namespaces/{NAME}/pods"))
}

fn restarts() -> Vec<Value> {
    let count = |pod: &Value| pod["status"]["containerStatuses"][0]["restartCount"].clone();
    our_pods().iter().map(count).collect()
}

fn addresses(app: &str) -> String {
    run(&format!(
        "kubectl -n {NAME} get pods --selector app={app} --output 'jsonpath={{.items[*].status.podIP}}'"
    ))
}

/// Has pods admitted for as long as the script runs.
fn admit_during(lab: &Lab, script: &str) -> String {
    std::thread::scope(|scope| {
        let flood = scope.spawn(in_this_lab(|| run(script)));
        while !flood.is_finished() {
            let reply = lab.dry_run(&pod("meanwhile"));
            assert!(reply.is_ok(), "{reply:?}");
        }
        flood.join().unwrap()
    })
}

#[test]
#[ignore = "make test-long: it fills the processors"]
fn floods_of_connections_and_of_large_reviews_keep_no_one_out_and_kill_no_replica() {
    let lab = Lab::alone();
    let (before, replicas, agent) = (restarts(), addresses(NAME), addresses(&format!("{NAME}-agent")));
    let replica = replicas.split(' ').next().unwrap();

    // Each port must answer a new connection while the idle ones are held.
    let idle = format!(
        r#"ulimit -n 4096
        flood() {{ for _ in $(seq 2048); do exec {{fd}}<>/dev/tcp/$1/$2; done; }}
        plain() {{ flood $1 $2; exec 3<>/dev/tcp/$1/$2; printf 'GET /readyz HTTP/1.0\r\n\r\n' >&3; head -n 1 <&3; }}
        ask() {{ printf 'GET / HTTP/1.0\r\n\r\n' | openssl s_client -quiet -connect $1:$2 2>/dev/null | grep HTTP; }}
        for replica in {replicas}; do (flood $replica 8080; ask $replica 8080) & done
        # The shims' port takes ten connections a second from one address, and may not be through the flood yet.
        (flood {replica} 8444; for _ in $(seq 10); do ask {replica} 8444 && break; sleep 0.2; done) &
        plain {replica} 8081 &
        plain {agent} 8081 &
        wait"#
    );
    let answers = admit_during(&lab, &idle);
    let count = |status| answers.matches(status).count();
    assert_eq!([count(" 404 "), count(" 200 ")], [3, 2], "{answers}");

    // Long text, and then small values, which take the most once they are parsed.
    let file = format!("/tmp/{}", lab.namespace);
    lab.afterwards({
        let remove = format!("rm -f {file}");
        move || drop(run(&remove))
    });
    for padding in [json!("x".repeat(8_000_000)), json!(vec![0; 4_000_000])] {
        let object = pod("large").merge(json!({ "padding": padding })).json;
        let request = json!({ "uid": "1", "kind": { "kind": "Pod" }, "operation": "CREATE", "namespace": lab.namespace, "object": object });
        let review = json!({ "request": request }).to_string();
        with_input("head", &format!("cat >{file}"), &review).unwrap();
        let length = review.len();
        // Some are whole, and some stop one byte or one chunk short.
        let reviews = format!(
            r"send() {{ (printf '{POST}%b' $1; cat {file}) | openssl s_client -quiet -connect {replica}:8080 2>/dev/null | grep HTTP; }}
            for _ in $(seq 10); do
              send 'Content-Length:{length}\r\n\r\n' & send 'Content-Length:{length}\r\n\r\n' &
              send 'Content-Length:{}\r\n\r\n' & send 'Transfer-Encoding:chunked\r\n\r\n{length:x}\r\n' &
            done >/dev/null
            wait
            send 'Content-Length:{length}\r\n\r\n'",
            length + 1
        );
        assert_eq!(admit_during(&lab, &reviews), "HTTP/1.1 200 OK");
    }
    assert_eq!(restarts(), before);
    let peaks = webhook::memory_kib("VmHWM");
    println!("The replicas' peaks, in KiB: {peaks:?}");
    assert!(peaks.iter().all(|peak| *peak < MOST_KIB), "{peaks:?}");
}
