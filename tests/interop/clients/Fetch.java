import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse.BodyHandlers;

/** Fetch.java API URL: prints what is at URL, or fails. It knows of no proxy and no CA. */
class Fetch {
    public static void main(String[] words) throws Exception {
        var url = URI.create(words[1]);
        if (words[0].equals("HttpURLConnection")) {
            url.toURL().openStream().transferTo(System.out);
            return;
        }
        var request = HttpRequest.newBuilder(url).build();
        var answer = HttpClient.newHttpClient().send(request, BodyHandlers.ofString());
        System.out.println(answer.body());
        System.exit(answer.statusCode() == 200 ? 0 : 1);
    }
}
