package egress

import (
	"encoding/pem"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestCABundleHoldsEachCertificateOnceAndNoKey(t *testing.T) {
	encode := func(kind, content string) string {
		return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: []byte(content)}))
	}
	first, second := encode("CERTIFICATE", "first"), encode("CERTIFICATE", "second")
	dir := t.TempDir()
	for name, content := range map[string]string{
		"windows.pem": "\uFEFF" + strings.ReplaceAll(first, "\n", "\r\n"),
		"server.pem":  encode("PRIVATE KEY", "secret") + second + second,
	} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	t.Setenv("SSL_CERT_DIR", dir)
	t.Setenv("SSL_CERT_FILE", filepath.Join(dir, "windows.pem"))
	if got, err := CABundle(); err != nil || string(got) != first+second {
		t.Errorf("got %q, %v", got, err)
	}
	t.Setenv("SSL_CERT_FILE", filepath.Join(dir, "missing.pem"))
	if _, err := CABundle(); err == nil || !strings.Contains(err.Error(), "SSL_CERT_FILE") {
		t.Errorf("got %v, want an error that names SSL_CERT_FILE", err)
	}
}
