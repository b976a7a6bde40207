package poll_test

import (
	"crypto/x509"
	"encoding/pem"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/sandboxd/sandboxd/internal/hub/hubtest"
	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

func TestPollerChecksTheHubsCertificate(t *testing.T) {
	// httptest has a certificate for the loopback address.
	donor := httptest.NewTLSServer(nil)
	donor.Close()
	key, err := x509.MarshalPKCS8PrivateKey(donor.TLS.Certificates[0].PrivateKey)
	hubtest.Must(t, err)
	file := sandboxtest.WriteFile(t, "hub.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: donor.Certificate().Raw}))+
		string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))
	addr := sandboxtest.FreeAddr(t)
	awaitLog(t, sandboxtest.Start(t, hubCommand(t, "--addr", addr, "--data-dir", t.TempDir(), "--tls-cert", file, "--tls-key", file)), "msg=listening")

	env := sandboxtest.New(t, "")
	for url, cause := range map[string]string{"https://" + addr: "SSL_CERT_FILE", "http://" + addr: "HTTPS server"} {
		if out := env.Run("", "poll", "--url", url, "--token", hubtest.RunnerToken); out.Code != 1 || !strings.Contains(out.Stderr, cause) {
			t.Errorf("%s: %v", url, out)
		}
	}
	env.Vars = []string{"SSL_CERT_FILE=" + file}
	startPoller(t, env, "https://"+addr)
}
